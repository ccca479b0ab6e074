// A pass's inputs, as ops/cuda/inputs.py lays them out. They are uploaded before the pass's first kernel,
// so they may be read before wait_for_previous_kernel.
//
// So may what earlier passes left: cached keys and values, recurrent state, and counts of drawn tokens. That holds
// because a pass's first kernel does not overlap, a slot has one span in a pass, and no span reads a page that another
// span of the pass writes.
#pragma once

constexpr int PAGE_TOKENS = 64;
constexpr int LAST_SAMPLED = -1;
constexpr int NOT_FINITE = -2;
constexpr int NO_MASK = -1;
constexpr int NO_ODDS = -1;

// One sequence's share of the pass.
struct __align__(16) Span {
  int first_row;
  int tokens;
  int start;  // tokens already in the caches
  int slot;
};

// A span's context. One more follows the last span's, with a share of 1.
struct Reach {
  int pages_at;        // where its pages are listed in the pass's *tables*, an array of ints
  float share_before;  // of all the pass's keys, that of the spans before it
};

// One row of the activations.
struct Token {
  int id;
  int slot;
  int cache_row;  // page * PAGE_TOKENS + its place in the page
  int positions[3];
};

// One token to draw. `Sampling` in ops/batch.py gives the rules.
struct Draw {
  u64 seed;
  int slot;
  int position;
  int top_k;
  float temperature;
  float top_p;
  float min_p;
  float presence_penalty;
  float frequency_penalty;
  int mask_at;  // these two are places in the tables
  int biases_at;
  int biases;
  int top_logprobs;
};

struct Bias {
  int id;
  float value;
};
