// Copies rows of bf16 into the layout of gemm/swizzled_inputs.cuh.
//
// Grid: (tokens, width / (THREADS * VECTOR)).

#include "gemm/swizzled_inputs.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    gemm_swizzle(const bf16* input, int stride, int width, bf16* output) {
  pdl_launch_dependents();
  pdl_wait();
  const int column = (blockIdx.y * THREADS + threadIdx.x) * VECTOR;
  if (column < width) {
    const SwizzledInputs copy = {output, int(gridDim.x)};
    copy.store(blockIdx.x, column, Vector::load(input + u64(blockIdx.x) * stride + column));
  }
}
