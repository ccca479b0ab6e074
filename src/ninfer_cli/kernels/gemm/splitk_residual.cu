// Split-K reduction for gemm/wgmma.cu, fused with the residual add and the next RMS norm.
//
// Parameters: WIDTH, SPLIT_K.
// Grid: (tokens).

#include "gemm/swizzled_inputs.cuh"
#include "common/row_norm.cuh"

static_assert(sizeof(WarpSums) <= SHARED_BYTES);

extern "C" __global__ void __launch_bounds__(THREADS)
    gemm_splitk_residual(const float* sums, float* residual, const float* factor, float eps, bf16* normed,
                         bf16* swizzled_copy) {
  pdl_launch_dependents();
  pdl_wait();
  const u64 row_start = u64(blockIdx.x) * WIDTH;
  BlockRow row;
  row.load(residual + row_start);
  row.each([&](Vector& value, int column) {
#pragma unroll
    for (int split = 0; split < SPLIT_K; ++split) {
      value = value + Vector::load(sums + u64(split) * gridDim.x * WIDTH + row_start + column);
    }
  });
  row.store(residual + row_start);
  row.normalise(factor, eps, shared_memory<WarpSums>());
  row.store(normed + row_start);
  if (swizzled_copy) {
    const SwizzledInputs copy = {swizzled_copy, int(gridDim.x)};
    row.each([&](Vector& value, int column) { copy.store(blockIdx.x, column, value); });
  }
}
