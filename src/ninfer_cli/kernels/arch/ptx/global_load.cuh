// The load that stands in for cp.async before sm_80.
#pragma once

// 16 aligned bytes of global memory, or zeros unless `valid`. The statement keeps its place among barriers, and the
// assembler, which knows that stores to shared memory cannot touch it, is free to issue a run of them together.
__device__ inline uint4 load_global_or_zero(const void* global, bool valid) {
  uint4 words = {};
  asm volatile("{.reg .pred valid; setp.ne.u32 valid, %5, 0; @valid ld.global.v4.u32 {%0,%1,%2,%3}, [%4];}"
               : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w)
               : "l"(global), "r"(u32(valid)));
  return words;
}
