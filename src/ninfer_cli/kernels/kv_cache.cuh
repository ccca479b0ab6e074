// A layer's KV cache: [page][KV head][keys, values][PAGE_TOKENS][HEAD_SIZE] of operands.
// Needs the parameters KV_HEADS and HEAD_SIZE.
#pragma once

#include "pass.cuh"

constexpr int KEYS_PLANE = 0;
constexpr int VALUES_PLANE = 1;

__device__ inline u64 cache_offset(int page, int kv_head, int plane, int token) {
  return (((u64(page) * KV_HEADS + kv_head) * 2 + plane) * PAGE_TOKENS + token) * HEAD_SIZE;
}

// What one split of the context contributes to one head's output, before the division by the sum of weights.
struct __align__(16) Partial {
  float values[HEAD_SIZE];
  float largest;  // the base-2 exponent that its weights are relative to
  float sum;      // 0 if it saw no key, and then `values` is not written
};

constexpr float LOWEST_SCORE = -1e30f;  // finite, so that the difference of two is a number
