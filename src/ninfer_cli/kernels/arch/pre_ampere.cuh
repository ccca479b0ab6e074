// What Volta and Turing use in place of bf16 instructions and cp.async. Their tensor cores take fp16.
#pragma once

#include "arch/fp16_saturate.cuh"
#include "arch/ptx/fp16.cuh"

constexpr bool OPERANDS_ARE_BF16 = false;

// Returns the nearest bf16, ties to even, in the upper half of the result.
__device__ inline u32 round_to_upper_half(float value) {
  constexpr u32 UNDER_HALF_AN_ULP = 0x7fffu;
  constexpr u32 QUIET_NAN = 0x7fffffffu;
  const u32 bits = __float_as_uint(value);
  const u32 odd = bits >> 16 & 1;
  return value == value ? bits + UNDER_HALF_AN_ULP + odd : QUIET_NAN;
}

// Packs two floats as a pair of bf16, rounded to nearest even.
__device__ inline u32 pack_bf16x2(float low, float high) {
  constexpr u32 UPPER_HALVES = 0x7632;
  return __byte_perm(round_to_upper_half(low), round_to_upper_half(high), UPPER_HALVES);
}

// Packs two floats as a pair of operands. Values beyond fp16's range saturate.
__device__ inline u32 pack_operands(float low, float high) {
  return pack_fp16x2_sat(low, high);
}

// Plain loads and stores stand in for cp.async, which leaves nothing to commit or to wait for.
__device__ inline void cp_async_zfill(void* shared, const void* global, bool valid) {
  *static_cast<uint4*>(shared) = load_global_or_zero(global, valid);
}

__device__ inline void cp_async(void* shared, const void* global) {
  cp_async_zfill(shared, global, true);
}

__device__ inline void cp_async_commit() {}

template <int PENDING>
__device__ inline void cp_async_wait() {}
