// Conversions, activations and reductions.
#pragma once

constexpr float LOG2_E = 1.4426950408889634f;

__device__ constexpr int ceil_div(int value, int divisor) {
  return (value + divisor - 1) / divisor;
}

__device__ inline int lane_index() {
  return threadIdx.x % WARP;
}

__device__ inline int warp_index() {
  return threadIdx.x / WARP;
}

template <class Value>
__device__ inline Value load_as(const void* address) {
  return *static_cast<const Value*>(address);
}

template <class Value>
__device__ inline void store_as(void* address, Value value) {
  *static_cast<Value*>(address) = value;
}

__device__ inline float low_of(u32 pair) {
  return __uint_as_float(pair << 16);
}

__device__ inline float high_of(u32 pair) {
  return __uint_as_float(pair & 0xffff0000u);
}

__device__ inline float to_float(bf16 value) {
  return low_of(value);
}

__device__ inline bf16 to_bf16(float value) {
  return static_cast<bf16>(pack_bf16x2(value, 0.0f));
}

__device__ inline float2 unpack_operands(u32 pair) {
  if constexpr (OPERANDS_ARE_BF16) {
    return make_float2(low_of(pair), high_of(pair));
  } else {
    return make_float2(half_to_float(static_cast<u16>(pair)), half_to_float(static_cast<u16>(pair >> 16)));
  }
}

__device__ inline operand to_operand(float value) {
  return static_cast<operand>(pack_operands(value, 0.0f));
}

// Eight neighbouring values, which one instruction moves as bf16 or as operands.
struct Vector {
  float at[VECTOR];

  __device__ static Vector unpack(uint4 pairs) {
    return {{low_of(pairs.x), high_of(pairs.x), low_of(pairs.y), high_of(pairs.y),
             low_of(pairs.z), high_of(pairs.z), low_of(pairs.w), high_of(pairs.w)}};
  }

  __device__ static Vector from_operands(uint4 pairs) {
    const float2 values[] = {unpack_operands(pairs.x), unpack_operands(pairs.y), unpack_operands(pairs.z),
                             unpack_operands(pairs.w)};
    return {{values[0].x, values[0].y, values[1].x, values[1].y, values[2].x, values[2].y, values[3].x, values[3].y}};
  }

  __device__ static Vector load(const bf16* address) {
    return unpack(load_as<uint4>(address));
  }

  __device__ static Vector load(const float* address) {
    const float4 first = load_as<float4>(address);
    const float4 second = load_as<float4>(address + 4);
    return {{first.x, first.y, first.z, first.w, second.x, second.y, second.z, second.w}};
  }

  __device__ uint4 operands() const {
    return make_uint4(pack_operands(at[0], at[1]), pack_operands(at[2], at[3]),
                      pack_operands(at[4], at[5]), pack_operands(at[6], at[7]));
  }

  __device__ void store(bf16* address) const {
    store_as(address, make_uint4(pack_bf16x2(at[0], at[1]), pack_bf16x2(at[2], at[3]),
                                 pack_bf16x2(at[4], at[5]), pack_bf16x2(at[6], at[7])));
  }

  __device__ void store(float* address) const {
    store_as(address, make_float4(at[0], at[1], at[2], at[3]));
    store_as(address + 4, make_float4(at[4], at[5], at[6], at[7]));
  }

  __device__ float sum_of_squares() const {
    float sum = 0.0f;
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      sum = fmaf(at[i], at[i], sum);
    }
    return sum;
  }

  __device__ float abs_max() const {
    float largest = 0.0f;
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      largest = fmaxf(largest, fabsf(at[i]));
    }
    return largest;
  }

  __device__ Vector operator*(float factor) const {
    Vector product;
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      product.at[i] = at[i] * factor;
    }
    return product;
  }

  __device__ Vector operator*(const Vector& other) const {
    Vector product;
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      product.at[i] = at[i] * other.at[i];
    }
    return product;
  }

  __device__ Vector operator+(const Vector& other) const {
    Vector sum;
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      sum.at[i] = at[i] + other.at[i];
    }
    return sum;
  }

  template <class Function>
  __device__ Vector map(Function function) const {
    Vector result;
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      result.at[i] = function(at[i]);
    }
    return result;
  }
};

__device__ inline float fast_exp(float x) {
  return fast_exp2(x * LOG2_E);
}

__device__ inline float sigmoid(float x) {
  return fast_reciprocal(1.0f + fast_exp(-x));
}

__device__ inline float silu(float x) {
  return x * sigmoid(x);
}

// Combines the values of each aligned group of LANES lanes, and gives all of them the result.
template <int LANES, class Value, class Combine>
__device__ inline Value warp_reduce(Value value, Combine combine) {
#pragma unroll
  for (int distance = LANES / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
  }
  return value;
}

struct Sum {
  template <class Value>
  __device__ Value operator()(Value a, Value b) const {
    return a + b;
  }
};

struct Max {
  __device__ float operator()(float a, float b) const {
    return fmaxf(a, b);
  }

  __device__ u32 operator()(u32 a, u32 b) const {
    return a > b ? a : b;
  }

  __device__ u64 operator()(u64 a, u64 b) const {
    return a > b ? a : b;
  }
};

template <int LANES = WARP>
__device__ inline float warp_sum(float value) {
  return warp_reduce<LANES>(value, Sum{});
}

// Returns the sum of this lane's value and those of all lower lanes.
template <class Value>
__device__ inline Value warp_inclusive_sum(Value value) {
#pragma unroll
  for (int distance = 1; distance < WARP; distance *= 2) {
    const Value lower = __shfl_up_sync(ALL_LANES, value, distance);
    value += lane_index() >= distance ? lower : Value{};
  }
  return value;
}

__device__ inline float minus_infinity() {
  return __uint_as_float(0xff800000u);
}

// Combines the values of a whole block. Another barrier must come before `scratch` is used again.
template <class Value, int WARPS, class Combine>
__device__ inline Value block_reduce(Value value, Value (&scratch)[WARPS], Combine combine) {
  static_assert((WARPS & (WARPS - 1)) == 0);
  value = warp_reduce<WARP>(value, combine);
  if (lane_index() == 0) {
    scratch[warp_index()] = value;
  }
  __syncthreads();
  return warp_reduce<WARPS>(scratch[lane_index() % WARPS], combine);
}
