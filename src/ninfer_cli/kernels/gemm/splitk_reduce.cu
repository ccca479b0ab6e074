// Split-K reduction for gemm/wgmma.cu: adds up the partial sums and applies the epilogue.
//
// Parameters: ROWS, SPLIT_K, Epilogue.
// Grid: (tokens, strips / THREADS).

#include "gemm/strip_stores.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    gemm_splitk_reduce(const float* sums, void* output, int output_stride, bf16* swizzled_copy) {
  pdl_launch_dependents();
  pdl_wait();
  const int strip = blockIdx.y * THREADS + threadIdx.x;
  if (strip >= ROWS / TILE_ROWS) {
    return;
  }
  Vector top = {};
  Vector bottom = {};
#pragma unroll
  for (int split = 0; split < SPLIT_K; ++split) {
    const float* own = sums + u64(split * gridDim.x + blockIdx.x) * ROWS + strip * TILE_ROWS;
    top = top + Vector::load(own);
    bottom = bottom + Vector::load(own + SIDE_ROWS);
  }
  const StripOutputs outputs = {output, output_stride, {swizzled_copy, int(gridDim.x)}};
  outputs.store(Epilogue{}, blockIdx.x, strip, top, bottom);
}
