// The KV cache of a sliding window: each slot has a ring buffer of RING_PAGES pages. Needs that parameter.
//
// A long span would overwrite keys that its first tokens still read. So its pages *overflow* into a scratch buffer if
// they start more than a page after the span does, and attention/ring_store.cu then moves the last ones to the ring.
#pragma once

#include "common/pass.cuh"

__device__ inline int ring_page(int slot, int index) {
  return slot * RING_PAGES + index / PAGE_TOKENS % max(RING_PAGES, 1);
}

constexpr int IN_RING = -1;

// Returns the page of the scratch buffer that has the token of this index, or IN_RING.
__device__ inline int overflow_page(const Span& span, int index) {
  const int earlier = index / PAGE_TOKENS * PAGE_TOKENS - span.start;
  return earlier > PAGE_TOKENS ? (span.first_row + earlier) / PAGE_TOKENS : IN_RING;
}

// The same for a row of the pass. A slot has one span in a pass.
__device__ inline int overflow_page(const Token* tokens, int row) {
  const int first = row - tokens[row].index % PAGE_TOKENS;
  const bool overflows = first > PAGE_TOKENS && tokens[first - PAGE_TOKENS - 1].slot == tokens[row].slot;
  return overflows ? first / PAGE_TOKENS : IN_RING;
}
