// Adds a branch and its bias to the residual, and writes the sum's layer norm.
//
// Parameters: WIDTH.
// Grid: (patches).

#include "common/row_norm.cuh"

struct Shared {
  WarpSums values;
  WarpSums squares;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

extern "C" __global__ void __launch_bounds__(THREADS)
    vision_norm(const bf16* branch, int stride, const float* branch_bias, float* residual, const float* factor,
                const float* bias, float eps, bf16* output) {
  pdl_launch_dependents();
  pdl_wait();
  Shared& shared = shared_memory<Shared>();
  const u64 patch = blockIdx.x;

  BlockRow row;
  row.load(residual + patch * WIDTH);
  float sum = 0.0f;
  row.each([&](Vector& value, int column) {
    value = value + Vector::load(branch + patch * stride + column) + Vector::load(branch_bias + column);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      sum += value.at[i];
    }
  });
  row.store(residual + patch * WIDTH);

  const float mean = block_reduce(sum, shared.values, Sum{}) / WIDTH;
  row.each([&](Vector& value, int) { value = value.map([&](float x) { return x - mean; }); });
  row.normalise(factor, eps, shared.squares);
  row.each([&](Vector& value, int column) { value = value + Vector::load(bias + column); });
  row.store(output + patch * WIDTH);
}
