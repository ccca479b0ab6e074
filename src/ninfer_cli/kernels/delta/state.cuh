// How Gated DeltaNet's state is stored: in fp32, or with the parameter HALF_STATE in fp16, which saturates.
#pragma once

#include "arch/fp16_saturate.cuh"

template <bool HALF>
struct StoredState {
  float value;

  template <class Floats>
  __device__ Floats load() const {
    return load_as<Floats>(this);
  }

  template <class Floats>
  __device__ void store(const Floats& values) {
    store_as(this, values);
  }

  // Returns the values as a store and a load would round them.
  __device__ static float4 as_stored(const float4& values) {
    return values;
  }
};

template <>
struct StoredState<true> {
  u16 half;

  template <class Floats>
  __device__ Floats load() const {
    return unpack(load_as<decltype(pack(Floats{}))>(this));
  }

  template <class Floats>
  __device__ void store(const Floats& values) {
    store_as(this, pack(values));
  }

  __device__ static float4 as_stored(const float4& values) {
    return unpack(pack(values));
  }

 private:
  __device__ static u32 pack(const float2& values) {
    return pack_fp16x2_sat(values.x, values.y);
  }

  __device__ static uint2 pack(const float4& values) {
    return make_uint2(pack_fp16x2_sat(values.x, values.y), pack_fp16x2_sat(values.z, values.w));
  }

  __device__ static float2 unpack(u32 pair) {
    return make_float2(half_to_float(u16(pair)), half_to_float(u16(pair >> 16)));
  }

  __device__ static float4 unpack(uint2 pairs) {
    const float2 first = unpack(pairs.x);
    const float2 second = unpack(pairs.y);
    return make_float4(first.x, first.y, second.x, second.y);
  }
};

// One number of a state. `load` and `store` move the float2 or float4 that starts at it.
using StateValue = StoredState<HALF_STATE>;
