// The instructions that every tier has.
#pragma once

// The block's dynamic shared memory.
template <class Layout>
__device__ inline Layout& shared_memory() {
  extern __shared__ __align__(128) u8 dynamic_shared[];
  return *reinterpret_cast<Layout*>(dynamic_shared);
}

__device__ inline u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

__device__ inline float half_to_float(u16 half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
}

// (value & mask) | bits, in one instruction.
__device__ inline u32 and_or(u32 value, u32 mask, u32 bits) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(value), "r"(mask), "r"(bits));
  return result;
}

// As `__byte_perm`, except that a selector whose top bit is set gives eight copies of its byte's top bit.
__device__ inline u32 permute_bytes(u32 low, u32 high, u32 selectors) {
  u32 result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selectors));
  return result;
}

// The low (0) or high (1) 16 bits, twice. As an operand of `fma_x2` it takes no instruction.
__device__ inline u32 repeat_half(u32 pair, int which) {
  u32 lows;
  u32 highs;
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %2; mov.b32 %0, {low, low}; mov.b32 %1, {high, high};}"
      : "=r"(lows), "=r"(highs)
      : "r"(pair));
  return which == 0 ? lows : highs;
}

// Hides a pointer's origin, so that a loop keeps it in registers and does not recompute it each iteration.
template <class Value>
__device__ inline const Value* opaque(const Value* pointer) {
  asm("" : "+l"(pointer));
  return pointer;
}

__device__ inline float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__device__ inline float fast_reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__device__ inline void prefetch_to_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// Programmatic dependent launch (PDL). A kernel may start once every block of the previous one has called
// pdl_launch_dependents. Until it has called pdl_wait it must write no global memory, and read none that this pass
// writes. Such memory is never read through __restrict__ or __ldg, which could move above the wait. Every block waits,
// even one with no work, so that a kernel's end implies the end of all before it.
__device__ inline void pdl_launch_dependents() {
#if TIER_PDL
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline void pdl_wait() {
#if TIER_PDL
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Packs two floats as a pair of fp16, rounded to nearest even. Too large a value becomes an infinity.
__device__ inline u32 pack_fp16x2(float low, float high) {
  u32 pair;
  asm("{.reg .f16 low, high; cvt.rn.f16.f32 low, %1; cvt.rn.f16.f32 high, %2; mov.b32 %0, {low, high};}"
      : "=r"(pair)
      : "f"(low), "f"(high));
  return pair;
}

// Loads 16 aligned bytes, or zeros unless `valid`: the stand-in for cp.async before sm_80. It is not reordered across
// barriers, but ptxas knows that stores to shared memory cannot alias it, and may issue several together.
__device__ inline uint4 load_global_or_zero(const void* global, bool valid) {
  uint4 words = {};
  asm volatile("{.reg .pred valid; setp.ne.u32 valid, %5, 0; @valid ld.global.v4.u32 {%0,%1,%2,%3}, [%4];}"
               : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w)
               : "l"(global), "r"(u32(valid)));
  return words;
}
