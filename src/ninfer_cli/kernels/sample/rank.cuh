// A token's *rank* is a unique sort key: it grows with the token's score and, for equal scores, falls with its id.
#pragma once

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
