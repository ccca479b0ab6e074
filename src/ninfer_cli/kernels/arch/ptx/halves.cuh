// Conversion to fp16, which every tier has.
#pragma once

// Packs two floats as a pair of fp16, rounded to nearest even. Too large a value becomes an infinity.
__device__ inline u32 pack_fp16x2(float low, float high) {
  u32 pair;
  asm("{.reg .f16 low, high; cvt.rn.f16.f32 low, %1; cvt.rn.f16.f32 high, %2; mov.b32 %0, {low, high};}"
      : "=r"(pair)
      : "f"(low), "f"(high));
  return pair;
}
