// RMS norm of the residual stream: all rows, or those listed in `rows`. `copy`, if given, gets them unnormalised.
//
// Parameters: WIDTH.
// Grid: (rows).

#include "common/row_norm.cuh"

static_assert(sizeof(WarpSums) <= SHARED_BYTES);

extern "C" __global__ void __launch_bounds__(THREADS)
    residual_rms_norm(const float* residual, const int* rows, const float* factor, float eps, bf16* output,
                      float* copy) {
  pdl_launch_dependents();
  const float* source = residual + u64(rows ? rows[blockIdx.x] : blockIdx.x) * WIDTH;
  pdl_wait();

  BlockRow row;
  row.load(source);
  if (copy) {
    row.store(copy + u64(blockIdx.x) * WIDTH);
  }
  row.normalise(factor, eps, shared_memory<WarpSums>());
  row.store(output + u64(blockIdx.x) * WIDTH);
}
