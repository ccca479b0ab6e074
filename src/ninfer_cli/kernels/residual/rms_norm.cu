// output = factor * rms(residual), for all rows or for those that `rows` lists. `copy`, if given, gets them as they are.
//
// Parameters: WIDTH.
// Grid: (rows).

#include "common/row_norm.cuh"

static_assert(sizeof(Sums) <= SHARED_BYTES);

extern "C" __global__ void __launch_bounds__(THREADS)
    residual_rms_norm(const float* residual, const int* rows, const float* factor, float eps, bf16* output, float* copy) {
  release_next_kernel();
  const float* source = residual + u64(rows ? rows[blockIdx.x] : blockIdx.x) * WIDTH;
  wait_for_previous_kernel();

  BlockRow row;
  row.load(source);
  if (copy) {
    row.store(copy + u64(blockIdx.x) * WIDTH);
  }
  row.normalise(factor, eps, shared_memory<Sums>());
  row.store(output + u64(blockIdx.x) * WIDTH);
}
