// Rounds the residual stream into some columns of the features that DFlash reads.
//
// Parameters: WIDTH.
// Grid: (tokens).

#include "common/row_norm.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    draft_features(const float* residual, bf16* features, int stride) {
  pdl_launch_dependents();
  pdl_wait();
  BlockRow row;
  row.load(residual + u64(blockIdx.x) * WIDTH);
  row.store(features + u64(blockIdx.x) * stride);
}
