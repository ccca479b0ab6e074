// The Sylvester-Hadamard transform, whose matrix has (-1)^popcount(i & j) in row i and column j.
#pragma once

// Divided by the square root of SIZE, which makes it orthogonal. Each aligned run of SIZE / VECTOR lanes holds one
// vector. There is a step for each bit of an index: the low three lie within a lane, and the others between lanes.
template <int SIZE>
__device__ inline Vector hadamard(Vector x) {
#pragma unroll
  for (int bit = 1; bit < VECTOR; bit *= 2) {
    const Vector before = x;
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      x.at[i] = before.at[i ^ bit] + (i & bit ? -before.at[i] : before.at[i]);
    }
  }
#pragma unroll
  for (int bit = 1; bit < SIZE / VECTOR; bit *= 2) {
    const float sign = lane_index() & bit ? -1.0f : 1.0f;
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      x.at[i] = fmaf(sign, x.at[i], __shfl_xor_sync(ALL_LANES, x.at[i], bit));
    }
  }
  return x * (1.0f / sqrtf(float(SIZE)));
}
