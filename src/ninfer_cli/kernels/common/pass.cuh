// A pass's inputs, as ops/cuda/runtime/inputs.py lays them out. They are uploaded before the pass's first kernel,
// so they may be read before pdl_wait.
//
// Data from earlier passes may be read early too: the KV cache, recurrent state, and the penalties' records. That is
// safe because a pass's first kernel is launched without PDL, a slot has one span in a pass, and no span reads a page
// that another span of the pass writes. Each of a drafter's passes counts as a pass.
#pragma once

constexpr int PAGE_TOKENS = 64;
constexpr int LAST_SAMPLED = -1;
constexpr int NOT_FINITE = -2;
constexpr int REJECTED = -1;  // the result of a sample that follows a rejected draft
constexpr int MAX_DRAFTS = 15;
constexpr int CANDIDATES = 16;
constexpr int NO_MASK = -1;
constexpr int NO_LOGPROBS = -1;

// One sequence's tokens in the pass.
struct __align__(16) Span {
  int first_row;
  int tokens;
  int start;  // tokens already in the caches
  int slot;
};

// A span's context. A last entry follows the spans', with `keys_before` 1.
struct Context {
  int pages_at;       // the offset of its page table in the pass's `tables`
  float keys_before;  // the fraction of the pass's keys that earlier spans have
};

// One row of the activations.
struct Token {
  int id;    // or, from LAST_SAMPLED down, an index into Upcoming::ids
  int next;  // likewise the token after it, for a drafter
  int slot;
  int cache_row;  // page * PAGE_TOKENS + its offset in the page
  int index;      // in its sequence
  int later;      // tokens after it in its span
  int positions[3];
};

// One token to sample. `Sampling` in ops/batch.py gives the rules.
struct Sample {
  u64 seed;
  int slot;
  int position;
  int top_k;
  float temperature;
  float top_p;
  float min_p;
  float presence_penalty;
  float frequency_penalty;
  float repetition_penalty;
  int window_start;  // the index of the first token that the repetition penalty counts
  int mask_at;  // this and `biases_at` are offsets in `tables`
  int biases_at;
  int biases;
  int top_logprobs;
  int row;
  int drafts_before;  // in its span; the penalties count them
};

// A span that samples.
struct SamplingSpan {
  int span;
  int first_sample;
  int samples;
  int usable;  // the most drafts that it may accept
};

struct Bias {
  int id;
  float value;
};

// What a slot keeps between passes: the token last sampled and then its drafts.
struct Upcoming {
  int ids[1 + MAX_DRAFTS];
};

__device__ inline int resolve(int id, const Upcoming& upcoming) {
  return id > LAST_SAMPLED ? id : upcoming.ids[LAST_SAMPLED - id];
}
