// The load that stands in for cp.async before sm_80.
#pragma once

// Loads 16 aligned bytes, or zeros unless `valid`: the stand-in for cp.async before sm_80. It is not reordered across
// barriers, but ptxas knows that stores to shared memory cannot alias it, and may issue several together.
__device__ inline uint4 load_global_or_zero(const void* global, bool valid) {
  uint4 words = {};
  asm volatile("{.reg .pred valid; setp.ne.u32 valid, %5, 0; @valid ld.global.v4.u32 {%0,%1,%2,%3}, [%4];}"
               : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w)
               : "l"(global), "r"(u32(valid)));
  return words;
}
