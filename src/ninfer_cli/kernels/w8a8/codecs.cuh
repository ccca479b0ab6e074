// The 8-bit operands of the W8A8 cuBLAS GEMMs, with one scale for each row of weights and each token. A codec has
//
//   MAX_VALUE        the value that a row's largest magnitude is scaled to
//   Sum              the type of cuBLAS's output
//   prepare(x)       an orthogonal map of each 32 columns, which four neighbouring lanes hold, for both operands
//   encode(x)        the byte of a scaled value
#pragma once

#include "common/hadamard.cuh"
#include "kv/rounding.cuh"

struct Fp8Operands {
  static constexpr float MAX_VALUE = kv::MAX_E4M3;
  using Sum = bf16;

  __device__ static Vector prepare(const Vector& x) {
    return x;
  }

  __device__ static u32 encode(float x) {
    constexpr u32 SIGN = 0x80;
    return kv::E4M3::nearest(fminf(fabsf(x), MAX_VALUE)) | (__float_as_uint(x) >> 24 & SIGN);
  }

  __device__ static Vector load(const Sum* sums) {
    return Vector::load(sums);
  }
};

// Uniform quantisation is too coarse beside an outlier, so a Hadamard rotation spreads each over its neighbours.
struct Int8Operands {
  static constexpr float MAX_VALUE = 127.0f;
  using Sum = int;

  __device__ static Vector prepare(const Vector& x) {
    return hadamard<HALF_COLUMNS>(x);
  }

  // Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits.
  __device__ static u32 encode(float x) {
    return __float_as_uint(x + 0x1.8p23f) & 0xff;
  }

  __device__ static Vector load(const Sum* sums) {
    const Vector bits = Vector::load(reinterpret_cast<const float*>(sums));
    return bits.map([](float x) { return float(int(__float_as_uint(x))); });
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

  template <class Codec>
  __device__ float scale() const {
    constexpr u32 MIN_BITS = 0x0d800000u;  // 2^-100
    return __uint_as_float(max(bits, MIN_BITS)) / Codec::MAX_VALUE;
  }
};

template <class Codec>
__device__ inline void store_codes(u8* address, const Vector& scaled) {
  u32 words[2] = {};
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) {
    words[i / 4] |= Codec::encode(scaled.at[i]) << i % 4 * 8;
  }
  store_as(address, make_uint2(words[0], words[1]));
}
