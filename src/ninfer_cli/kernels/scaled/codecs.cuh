// The operands of scaled GEMMs, which have one scale for each row of weights and each token. A codec has
//
//   Code               the type of an operand
//   Sum, load(sums)    the type of cuBLAS's output, and eight of those
//   SMOOTHED           whether activations are divided by a factor for each column, and weights multiplied by it,
//                      after which both take a Hadamard transform of each tile's columns
//   scale(largest)     what a row with this largest magnitude is divided by
//   store(codes, x)    rounds eight scaled values
#pragma once

#include "kv/rounding.cuh"

template <class Encode>
__device__ inline void store_bytes(u8* codes, const Vector& x, Encode encode) {
  u32 words[2] = {};
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) {
    words[i / 4] |= encode(x.at[i]) << i % 4 * 8;
  }
  store_as(codes, make_uint2(words[0], words[1]));
}

// A row's largest value is scaled to between 2^14 and 2^15. The scale is a power of two, so bf16 values stay exact
// down to 2^-31 of that one.
struct Fp16Operands {
  using Code = u16;
  using Sum = float;
  static constexpr bool SMOOTHED = false;

  __device__ static Vector load(const Sum* sums) {
    return Vector::load(sums);
  }

  __device__ static float scale(float largest) {
    constexpr u32 EXPONENT_BITS = 0x7f800000u;
    return __uint_as_float(__float_as_uint(largest) & EXPONENT_BITS) * 0x1p-14f;
  }

  __device__ static void store(Code* codes, const Vector& x) {
    store_as(codes, make_uint4(pack_fp16x2(x.at[0], x.at[1]), pack_fp16x2(x.at[2], x.at[3]),
                               pack_fp16x2(x.at[4], x.at[5]), pack_fp16x2(x.at[6], x.at[7])));
  }
};

struct Fp8Operands {
  using Code = u8;
  using Sum = bf16;
  static constexpr bool SMOOTHED = false;

  __device__ static Vector load(const Sum* sums) {
    return Vector::load(sums);
  }

  __device__ static float scale(float largest) {
    return largest / kv::MAX_E4M3;
  }

  __device__ static void store(Code* codes, const Vector& x) {
    store_bytes(codes, x, [](float value) {
      constexpr u32 SIGN = 0x80;
      return kv::E4M3::nearest(fminf(fabsf(value), kv::MAX_E4M3)) | (__float_as_uint(value) >> 24 & SIGN);
    });
  }
};

// Uniform quantisation is too coarse beside an outlier. Smoothing shrinks the columns that always hold one, and a
// Hadamard rotation spreads any other over its neighbours.
struct Int8Operands {
  using Code = u8;
  using Sum = int;
  static constexpr bool SMOOTHED = true;

  __device__ static Vector load(const Sum* sums) {
    const Vector bits = Vector::load(reinterpret_cast<const float*>(sums));
    return bits.map([](float x) { return float(int(__float_as_uint(x))); });
  }

  __device__ static float scale(float largest) {
    return largest / 127.0f;
  }

  // Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits.
  __device__ static void store(Code* codes, const Vector& x) {
    store_bytes(codes, x, [](float value) { return __float_as_uint(value + 0x1.8p23f) & 0xff; });
  }
};

// The largest magnitude so far, kept as bits so that a NaN wins and reaches the result through the scale.
struct AbsMax {
  u32 bits;

  __device__ void include(const Vector& x) {
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      bits = max(bits, __float_as_uint(x.at[i]) & 0x7fffffffu);
    }
  }

  // It is never so small that a scale's reciprocal would overflow.
  __device__ float value() const {
    constexpr u32 MIN_BITS = 0x0d800000u;  // 2^-100
    return __uint_as_float(max(bits, MIN_BITS));
  }
};
