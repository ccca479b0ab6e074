// E4M3 codes, and one fp16 scale for the whole head.
#pragma once

#include "rounding.cuh"

namespace kv {

struct Fp8 {
  static constexpr int BITS = 8;
  static constexpr int GROUP_SIZE = HEAD_SIZE;
  static constexpr float MAX_CODE = MAX_E4M3;
  using Scale = HalfScale;

  __device__ static Scale encode(u32 (&fields)[VECTOR], int field, const Vector& x) {
    constexpr float MIN_SCALE = 0x1p-24f;
    constexpr u32 SIGN = 0x80;
    const float largest = abs_max<GROUP_SIZE>(x);
    const Scale scale = Scale::nearest(fmaxf(largest / MAX_CODE, MIN_SCALE), largest);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      const u32 magnitude = E4M3::nearest(fminf(quotient(fabsf(x.at[i]), scale.value()), MAX_CODE));
      fields[i] = (x.at[i] < 0.0f ? SIGN | magnitude : magnitude) << field * BITS;
    }
    return scale;
  }

  // With the mantissas aligned, a code's bits are an operand that is off by the difference of the biases.
  __device__ static void decode(u32 (&pairs)[2], u32 word) {
    constexpr int SHIFT = OPERAND_MANTISSA - 3;
    constexpr u32 MAGNITUDES = (0x7f << SHIFT) * BOTH_HALVES;
    constexpr u32 SIGNS = 0x8000 * BOTH_HALVES;
    constexpr u32 REBIAS = operand_pair(power_of_two(OPERAND_BIAS - 7));
    pairs[0] = fma_x2(and_or(word << SHIFT, MAGNITUDES, word << BITS & SIGNS), REBIAS, 0);
    pairs[1] = fma_x2(and_or(word >> (BITS - SHIFT), MAGNITUDES, word & SIGNS), REBIAS, 0);
  }
};

}  // namespace kv
