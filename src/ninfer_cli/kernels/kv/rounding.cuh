// Helpers of the KV quantisers: finding a group's scale, and rounding to small floats.
#pragma once

namespace kv {

constexpr float MAX_HALF = 65504.0f;
constexpr int FLOAT_MANTISSA = 23;
constexpr int FLOAT_BIAS = 127;
constexpr int OPERAND_MANTISSA = OPERANDS_ARE_BF16 ? 7 : 10;
constexpr int OPERAND_BIAS = OPERANDS_ARE_BF16 ? 127 : 15;
constexpr u32 BOTH_HALVES = 0x00010001u;

__device__ constexpr float power_of_two(int exponent) {
  float power = 1.0f;
  for (int i = 0; i < (exponent < 0 ? -exponent : exponent); ++i) {
    power *= exponent < 0 ? 0.5f : 2.0f;
  }
  return power;
}

// The bits of a constant that an operand holds exactly.
__device__ constexpr u32 operand_bits(float value) {
  if (value <= 0.0f) {
    return value == 0.0f ? 0 : 0x8000u | operand_bits(-value);
  }
  int exponent = OPERAND_BIAS;
  for (; value >= 2.0f; value *= 0.5f) {
    ++exponent;
  }
  for (; value < 1.0f; value *= 2.0f) {
    --exponent;
  }
  return exponent << OPERAND_MANTISSA | u32((value - 1.0f) * (1 << OPERAND_MANTISSA));
}

__device__ constexpr u32 operand_pair(float value) {
  return operand_bits(value) * BOTH_HALVES;
}

constexpr u32 ONES = operand_pair(1.0f);

// An unsigned float with MANTISSA bits of mantissa and the exponent bias BIAS.
template <int MANTISSA, int BIAS>
struct SmallFloat {
  static constexpr int EXTRA_BITS = FLOAT_MANTISSA - MANTISSA;

  // `value` is from 0 to the format's maximum. Adding a power of two rounds away the extra bits, ties to even.
  __device__ static u32 nearest(float value) {
    constexpr u32 EXPONENT = 0x7f800000u;
    constexpr float MIN_NORMAL = power_of_two(1 - BIAS);
    constexpr float TO_OWN_BIAS = power_of_two(BIAS - FLOAT_BIAS);
    const float power = fmaxf(__uint_as_float(__float_as_uint(value) & EXPONENT), MIN_NORMAL) * (1 << EXTRA_BITS);
    const float rounded = (value + power) - power;
    return __float_as_uint(rounded * TO_OWN_BIAS) >> EXTRA_BITS;
  }

  __device__ static float value_of(u32 bits) {
    constexpr float TO_FLOAT_BIAS = power_of_two(FLOAT_BIAS - BIAS);
    return __uint_as_float(bits << EXTRA_BITS) * TO_FLOAT_BIAS;
  }
};

using E5M10 = SmallFloat<10, 15>;
using E4M3 = SmallFloat<3, 7>;
using E2M1 = SmallFloat<1, 1>;
constexpr float MAX_E4M3 = 448.0f;

// Returns the largest magnitude in the lane's group. It compares bits, as fmaxf would drop a NaN.
template <int GROUP_SIZE>
__device__ inline float abs_max(const Vector& x) {
  u32 bits = 0;
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) {
    bits = max(bits, __float_as_uint(x.at[i]) & 0x7fffffffu);
  }
  return __uint_as_float(warp_reduce<GROUP_SIZE / VECTOR>(bits, [](u32 a, u32 b) { return max(a, b); }));
}

// One Newton step makes the quotient exact enough to see ties, without the branches of a division.
__device__ inline float quotient(float value, float scale) {
  const float inverse = fast_reciprocal(scale);
  const float estimate = value * inverse;
  return fmaf(fmaf(-estimate, scale, value), inverse, estimate);
}

__device__ inline int nearest_code(float value, float scale, float largest_code) {
  const float code = fminf(fmaxf(rintf(quotient(value, scale)), -largest_code), largest_code);
  return scale > 0.0f ? int(code) : 0;
}

// Scales saturate. A group whose `largest` magnitude is not finite gets a NaN scale.
struct HalfScale {
  u16 bits;

  __device__ static HalfScale nearest(float scale, float largest) {
    constexpr u32 NOT_A_NUMBER = 0x7e00;
    return {u16(isfinite(largest) ? E5M10::nearest(fminf(scale, MAX_HALF)) : NOT_A_NUMBER)};
  }

  __device__ float value() const {
    return half_to_float(bits);
  }
};

struct ByteScale {
  static constexpr u32 NOT_A_NUMBER = 0x7f;
  u8 bits;

  __device__ static ByteScale nearest(float scale, float largest) {
    return {u8(isfinite(largest) ? E4M3::nearest(fminf(scale, MAX_E4M3)) : NOT_A_NUMBER)};
  }

  __device__ float value() const {
    return bits == NOT_A_NUMBER ? __uint_as_float(0x7fffffffu) : E4M3::value_of(bits);
  }
};

}  // namespace kv
