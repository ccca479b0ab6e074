// Applies the per-token and per-row scales to the output of a W8A8 GEMM, and then the epilogue.
//
// Parameters: Codec, Epilogue (StoreBf16, StoreSwiglu or AddResidual, which here only adds).
// Grid: (output width / (THREADS * VECTOR), tokens).

#include "w8a8/codecs.cuh"

struct ScaledSums {
  const Codec::Sum* sums;
  const float* row_scales;
  float token_scale;

  __device__ Vector from(int row) const {
    return Codec::load(sums + row) * (Vector::load(row_scales + row) * token_scale);
  }
};

__device__ inline void finish(StoreBf16, const ScaledSums& sums, int column, void* output, u64 at) {
  sums.from(column).store(static_cast<bf16*>(output) + at);
}

__device__ inline void finish(StoreSwiglu, const ScaledSums& sums, int column, void* output, u64 at) {
  const Vector gates = sums.from(SIDES * column).map([](float x) { return silu(x); });
  (gates * sums.from(SIDES * column + SIDE_ROWS)).store(static_cast<bf16*>(output) + at);
}

__device__ inline void finish(AddResidual, const ScaledSums& sums, int column, void* output, u64 at) {
  const Vector added = sums.from(column);
  Vector total = Vector::load(static_cast<float*>(output) + at);
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) {
    total.at[i] += added.at[i];
  }
  total.store(static_cast<float*>(output) + at);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    w8a8_epilogue(const Codec::Sum* sums, int rows, const float* row_scales, const float* token_scales, int width,
                  void* output, int output_stride) {
  pdl_launch_dependents();
  pdl_wait();
  const u64 token = blockIdx.y;
  const int column = (blockIdx.x * THREADS + threadIdx.x) * VECTOR;
  if (column < width) {
    finish(Epilogue{}, {sums + token * rows, row_scales, token_scales[token]}, column, output,
           token * output_stride + column);
  }
}
