// Applies the per-token and per-row scales to the output of a scaled GEMM, and then the epilogue.
//
// Parameters: Codec, Epilogue (any of gemm/epilogues.cuh; AddResidual here only adds).
// Grid: (tokens, output width / (THREADS * VECTOR)).

#include "scaled/codecs.cuh"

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

template <class StoreAnyFp32>
__device__ inline void finish(StoreAnyFp32, const ScaledSums& sums, int column, void* output, u64 at) {
  sums.from(column).store(static_cast<float*>(output) + at);
}

template <class Activation>
__device__ inline void finish(StoreGated<Activation>, const ScaledSums& sums, int column, void* output, u64 at) {
  const Vector product = joined<Activation>(sums.from(SIDES * column), sums.from(SIDES * column + SIDE_ROWS));
  product.store(static_cast<bf16*>(output) + at);
}

__device__ inline void finish(AddResidual, const ScaledSums& sums, int column, void* output, u64 at) {
  float* residual = static_cast<float*>(output) + at;
  (Vector::load(residual) + sums.from(column)).store(residual);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    scaled_epilogue(const Codec::Sum* sums, int rows, const float* row_scales, const float* token_scales, int width,
                  void* output, int output_stride) {
  pdl_launch_dependents();
  pdl_wait();
  const u64 token = blockIdx.x;
  const int column = (blockIdx.y * THREADS + threadIdx.x) * VECTOR;
  if (column < width) {
    finish(Epilogue{}, {sums + token * rows, row_scales, token_scales[token]}, column, output,
           token * output_stride + column);
  }
}
