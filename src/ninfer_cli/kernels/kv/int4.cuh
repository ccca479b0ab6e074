// Codes within ±7, and an fp16 scale for each group of 32. A nibble is its code plus 8.
#pragma once

#include "rounding.cuh"

namespace kv {

struct Int4 {
  static constexpr int BITS = 4;
  static constexpr int GROUP_SIZE = 32;
  static constexpr float MAX_CODE = 7.0f;
  static constexpr int CODE_OFFSET = 8;
  using Scale = HalfScale;

  __device__ static Scale encode(u32 (&fields)[VECTOR], int field, const Vector& x) {
    const float largest = abs_max<GROUP_SIZE>(x);
    const Scale scale = Scale::nearest(largest / MAX_CODE, largest);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      fields[i] = u32(nearest_code(x.at[i], scale.value(), MAX_CODE) + CODE_OFFSET) << field * BITS;
    }
    return scale;
  }

  // ORing a nibble into the low bits of the operand BASE adds its value.
  __device__ static void decode(u32 (&pairs)[4], u32 word) {
    constexpr float BASE = 1 << OPERAND_MANTISSA;
    constexpr u32 BASES = operand_pair(BASE);
    constexpr u32 EXCESS = operand_pair(-(BASE + CODE_OFFSET));
#pragma unroll
    for (int field = 0; field < 4; ++field) {
      pairs[field] = fma_x2(and_or(word >> field * BITS, 0xf * BOTH_HALVES, BASES), ONES, EXCESS);
    }
  }
};

}  // namespace kv
