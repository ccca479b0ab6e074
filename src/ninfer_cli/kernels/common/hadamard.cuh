// The Sylvester-Hadamard transform, whose matrix has (-1)^popcount(i & j) in row i and column j.
#pragma once

// The transform is divided by sqrt(SIZE), which makes it orthogonal. Each aligned group of SIZE / VECTOR lanes holds
// one vector. Each bit of an index has a butterfly: the low three within a lane, and the others between lanes.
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

// Transforms each row of a warp's C fragments. Column 8i + 2c + j is in fragment i of lane 4g + c.
template <int FRAGMENTS>
__device__ inline void hadamard_rows(float (&x)[FRAGMENTS][4]) {
  auto butterfly = [](float& a, float& b) {
    const float sum = a + b;
    b = a - b;
    a = sum;
  };
#pragma unroll
  for (int bit = 1; bit < FRAGMENTS; bit *= 2) {
#pragma unroll
    for (int i = 0; i < 4 * FRAGMENTS; ++i) {
      if ((i / 4 & bit) == 0) {
        butterfly(x[i / 4][i % 4], x[i / 4 | bit][i % 4]);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < FRAGMENTS; ++i) {
    butterfly(x[i][0], x[i][1]);
    butterfly(x[i][2], x[i][3]);
#pragma unroll
    for (float& value : x[i]) {
#pragma unroll
      for (int bit = 1; bit <= 2; bit *= 2) {
        value = fmaf(lane_index() & bit ? -1.0f : 1.0f, value, __shfl_xor_sync(ALL_LANES, value, bit));
      }
      value *= 1.0f / sqrtf(8.0f * FRAGMENTS);
    }
  }
}
