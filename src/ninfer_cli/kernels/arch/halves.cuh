// Saturating conversion to fp16, on every tier.
#pragma once

#include "arch/ptx/halves.cuh"

// A comparison lets NaN through, where fminf and fmaxf would drop it.
__device__ inline float clamp_to_fp16(float value) {
  constexpr float LARGEST = 65504.0f;
  return fabsf(value) > LARGEST ? copysignf(LARGEST, value) : value;
}

__device__ inline u32 pack_saturated_halves(float low, float high) {
  return pack_halves(clamp_to_fp16(low), clamp_to_fp16(high));
}
