// Split-KV: how the FlashAttention kernels divide contexts for attention/merge.cu. Needs HEADS and HEAD_SIZE.
//
// Each span has one split, and the extra ones go to the spans in proportion to their contexts, so that one long context
// among short ones is still read by the whole GPU. A global split is numbered over the whole pass.
#pragma once

#include "common/pass.cuh"

// For one span; the blocks of any further ones are idle. Wide heads are few, so they need more to fill a card.
constexpr int MAX_SPLITS = HEAD_SIZE > 256 ? 64 : 40;
constexpr float MIN_SCORE = -1e30f;  // finite, so that the difference of two is a number

// One split's contribution to one head's output, before the division by the softmax sum.
struct __align__(16) Partial {
  float values[HEAD_SIZE];
  float row_max;  // the base-2 exponent that its probabilities are relative to
  float sum;      // 0 if it saw no key, and then `values` may not be written
};

// Returns what a head's sink adds to a softmax sum that is relative to this base-2 exponent. Needs the parameter SINKS.
__device__ inline float sink_weight(const float* sinks, int head, float exponent) {
  return SINKS ? fast_exp2(fmaf(sinks[head], LOG2_E, -exponent)) : -0.0f;
}

struct SplitKv {
  const Context* contexts;
  int extra_splits;
  int longest;  // the tokens of the longest span

  __device__ int first_split(int span) const {
    return span + int(extra_splits * contexts[span].keys_before + 0.5f);
  }

  __device__ int splits(int span) const {
    return min(first_split(span + 1) - first_split(span), MAX_SPLITS);
  }

  __device__ int span_of(int global_split, int spans) const {
    int low = max(global_split - extra_splits, 0);
    int high = min(global_split, spans - 1);
    while (low < high) {
      const int middle = (low + high + 1) / 2;
      const bool reached = first_split(middle) <= global_split;
      low = reached ? middle : low;
      high = reached ? high : middle - 1;
    }
    return low;
  }

  // `token` counts from the span's first.
  __device__ int partial_index(int global_split, int token, int head) const {
    return (global_split * longest + token) * HEADS + head;
  }
};
