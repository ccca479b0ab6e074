// A pass's inputs, as ops/cuda/runtime/inputs.py lays them out. They are uploaded before the pass's first kernel,
// so they may be read before pdl_wait.
//
// So may what earlier passes left: cached keys and values, recurrent state, and counts of drawn tokens. That holds
// because a pass's first kernel does not overlap, a slot has one span in a pass, and no span reads a page that another
// span of the pass writes. Each of a drafter's passes counts as a pass.
#pragma once

constexpr int PAGE_TOKENS = 64;
constexpr int LAST_SAMPLED = -1;
constexpr int NOT_FINITE = -2;
constexpr int REJECTED = -1;  // as a result: a draw after the last that counts
constexpr int MAX_DRAFTS = 15;
constexpr int CANDIDATES = 16;
constexpr int NO_MASK = -1;
constexpr int NO_LOGPROBS = -1;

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
  int id;    // or, from LAST_SAMPLED down, a place in Upcoming::ids
  int next;  // likewise the token after it, for a drafter
  int slot;
  int cache_row;  // page * PAGE_TOKENS + its place in the page
  int index;      // in its sequence
  int later;      // tokens after it in its span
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
  int row;
  int drafts_before;  // in its span; the penalties count them
  int proposal;       // the number of the draft that it judges by rejection, or 0
};

// A span that draws.
struct Drawer {
  int span;
  int first_draw;
  int draws;
  int usable;  // the most drafts that it may accept
};

struct Bias {
  int id;
  float value;
};

// The distribution that a draft was drawn from.
struct Proposal {
  int ids[CANDIDATES];
  float chances[CANDIDATES];
};

// What a slot keeps between passes: the token last sampled and then its drafts.
struct Upcoming {
  int ids[1 + MAX_DRAFTS];
  Proposal proposals[1 + MAX_DRAFTS];
};

__device__ inline int resolve(int id, const Upcoming& upcoming) {
  return id > LAST_SAMPLED ? id : upcoming.ids[LAST_SAMPLED - id];
}
