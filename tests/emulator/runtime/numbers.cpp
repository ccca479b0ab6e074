// Conversions and arithmetic that the host has no instruction for.
#include "runtime.h"

namespace emulator {
namespace {

constexpr u32 BF16_NAN = 0x7fff;
constexpr u32 HIGH_HALF = 0xffff0000u;

float from_bits(u32 bits) {
  return __builtin_bit_cast(float, bits);
}

u32 round_to_bf16(float value) {
  const u32 bits = __builtin_bit_cast(u32, value);
  const u32 odd = bits >> 16 & 1;
  return __builtin_isnan(value) ? BF16_NAN : (bits + 0x7fff + odd) >> 16;
}

// Adding a power of two 13 bits above the value makes the host round it to fp16's last place, subnormals included.
u32 round_to_fp16(float value) {
  constexpr u32 FP16_NAN = 0x7fff;
  constexpr u32 FP16_INFINITY = 0x7c00;
  constexpr u32 FLOAT_EXPONENT = 0x7f800000;
  constexpr int EXTRA_MANTISSA_BITS = 13;
  constexpr float MIN_NORMAL = 0x1p-14f;
  constexpr float FIRST_TO_OVERFLOW = 65520.0f;
  constexpr float BIAS_DIFFERENCE = 0x1p-112f;
  if (__builtin_isnan(value)) {
    return FP16_NAN;
  }
  const u32 sign = __builtin_bit_cast(u32, value) >> 31 << 15;
  const float magnitude = __builtin_fabsf(value);
  if (magnitude >= FIRST_TO_OVERFLOW) {
    return sign | FP16_INFINITY;
  }
  const float normal = magnitude < MIN_NORMAL ? MIN_NORMAL : magnitude;
  const float rounder = from_bits(__builtin_bit_cast(u32, normal) & FLOAT_EXPONENT) * (1 << EXTRA_MANTISSA_BITS);
  const float rounded = (magnitude + rounder) - rounder;
  return sign | __builtin_bit_cast(u32, rounded * BIAS_DIFFERENCE) >> EXTRA_MANTISSA_BITS;
}

}  // namespace

float half_to_float(u16 half) {
  constexpr u32 HALF_SIGN = 0x8000;
  constexpr u32 HALF_EXPONENT = 0x7c00;
  constexpr u32 FLOAT_EXPONENT = 0x7f800000;
  constexpr int EXTRA_MANTISSA_BITS = 13;
  constexpr double BIAS_DIFFERENCE = 0x1p112;
  const u32 moved = (half & HALF_SIGN) << 16 | (half & ~HALF_SIGN) << EXTRA_MANTISSA_BITS;
  const bool finite = (half & HALF_EXPONENT) != HALF_EXPONENT;
  return finite ? static_cast<float>(from_bits(moved) * BIAS_DIFFERENCE) : from_bits(moved | FLOAT_EXPONENT);
}

u32 pack_bf16x2(float low, float high) {
  return round_to_bf16(high) << 16 | round_to_bf16(low);
}

u32 pack_fp16x2(float low, float high) {
  return round_to_fp16(high) << 16 | round_to_fp16(low);
}

// It rounds to a float on the way, which differs from the instruction only if that is inexact. The product is taken in
// doubles because the host is slow to multiply subnormal floats.
u32 fma_x2(u32 a, u32 b, u32 c) {
  const auto high = [](u32 pair) { return static_cast<double>(from_bits(pair & HIGH_HALF)); };
  return pack_bf16x2(high(a << 16) * high(b << 16) + high(c << 16), high(a) * high(b) + high(c));
}

// The low three bits of each nibble of the selector pick one of the eight bytes.
u32 permute_bytes(u32 low, u32 high, u32 selector) {
  const u64 bytes = static_cast<u64>(high) << 32 | low;
  u32 permuted = 0;
  for (int place = 0; place < 4; ++place) {
    const int source = selector >> 4 * place & 7;
    permuted |= static_cast<u32>(bytes >> 8 * source & 0xff) << 8 * place;
  }
  return permuted;
}

void sincospi(float x, float* sine, float* cosine) {
  constexpr double PI = 3.14159265358979323846;
  const double angle = PI * __builtin_remainder(x, 2.0);
  *sine = __builtin_sin(angle);
  *cosine = __builtin_cos(angle);
}

}  // namespace emulator
