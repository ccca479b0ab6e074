// Saturating conversion to fp16, on every tier.
#pragma once

// A comparison lets NaN through, where fminf and fmaxf would drop it.
__device__ inline float clamp_to_fp16(float value) {
  constexpr float MAX_FP16 = 65504.0f;
  return fabsf(value) > MAX_FP16 ? copysignf(MAX_FP16, value) : value;
}

__device__ inline u32 pack_fp16x2_sat(float low, float high) {
  return pack_fp16x2(clamp_to_fp16(low), clamp_to_fp16(high));
}
