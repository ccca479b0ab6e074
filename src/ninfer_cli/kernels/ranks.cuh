// How the two sampling kernels order tokens. Needs the parameter PUBLIC_TOKENS.
//
// A token's *rank* is an integer that grows with its score and, for equal scores, falls with its id, so no two are
// equal. The vocabulary is cut into slices, and a slice's best rank says whether it can matter at all.
#pragma once

#include "pass.cuh"

constexpr int SLICE = WARP * VECTOR;
constexpr int SLICES = ceil_div(PUBLIC_TOKENS, SLICE);
constexpr u64 NOT_FINITE_RANK = ~0ull;
constexpr u32 FLOAT_SIGN = 0x80000000u;

__device__ inline u64 rank_of(float score, int id) {
  const u32 bits = __float_as_uint(score == 0.0f ? 0.0f : score);
  return u64(bits & FLOAT_SIGN ? ~bits : bits | FLOAT_SIGN) << 32 | ~u32(id);
}

__device__ inline int id_of(u64 rank) {
  return ~u32(rank);
}

__device__ inline float score_of(u64 rank) {
  const u32 bits = rank >> 32;
  return __uint_as_float(bits & FLOAT_SIGN ? bits ^ FLOAT_SIGN : ~bits);
}
