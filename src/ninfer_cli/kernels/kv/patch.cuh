// What codecs have in common.
#pragma once

#include "common/fragments.cuh"
#include "common/pass.cuh"

constexpr int KEYS_PLANE = 0;
constexpr int VALUES_PLANE = 1;

// The values of 32 tokens in 32 columns, transposed for an A fragment. In lane 4g + c, [i][j] is the pair of tokens
// 8i + 2c and 8i + 2c + 1 in column 8j + g.
constexpr int PATCH = 32;
using ValuePatch = u32[PATCH / VECTOR][PATCH / VECTOR];

// Keeps the start of eight columns inside the head, for readers whose last results are not used.
__device__ inline int within_head(int column) {
  return min(column, HEAD_SIZE - VECTOR);
}
