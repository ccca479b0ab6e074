// Sums `rows` rows of the residual stream after their RMS norm, in fp32, for an embedding.
//
// Parameters: WIDTH.
// Grid: (1). Most embedding models pool one row.

#include "common/row_norm.cuh"

struct Shared {
  WarpSums sums[2];  // used in turn, as a warp may start on the next row while another reads this one's
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

extern "C" __global__ void __launch_bounds__(THREADS)
    residual_pool(const float* residual, int rows, const float* factor, float eps, float* output) {
  pdl_wait();
  BlockRow total = {};
  for (int index = 0; index < rows; ++index) {
    BlockRow row = {};
    row.load(residual + u64(index) * WIDTH);
    row.normalise(factor, eps, shared_memory<Shared>().sums[index % 2]);
#pragma unroll
    for (int i = 0; i < ROUNDS; ++i) {
      total.values[i] = total.values[i] + row.values[i];
    }
  }
  total.store(output);
}
