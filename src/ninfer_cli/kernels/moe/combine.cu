// Adds the weighted outputs of a token's pairs and of any shared expert to the residual stream, and normalises the sum.
//
// Parameters: WIDTH, TOP_K, HAS_SHARED.
// Grid: (tokens).

#include "moe/common.cuh"
#include "common/row_norm.cuh"

static_assert(sizeof(WarpSums) <= SHARED_BYTES);

extern "C" __global__ void __launch_bounds__(THREADS)
    moe_combine(const Choice* choices, const int* positions, const bf16* sorted, const bf16* shared_outputs,
                float* residual, const float* factor, float eps, bf16* normed) {
  pdl_launch_dependents();
  pdl_wait();
  const u64 token = blockIdx.x;
  BlockRow row;
  row.load(residual + token * WIDTH);
#pragma unroll
  for (int choice = 0; choice < TOP_K + HAS_SHARED; ++choice) {
    const float weight = choices[token * (TOP_K + 1) + choice].weight;
    const bf16* own =
        choice < TOP_K ? sorted + u64(positions[token * TOP_K + choice]) * WIDTH : shared_outputs + token * WIDTH;
    row.each([&](Vector& sum, int column) {
      const Vector output = Vector::load(own + column);
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) {
        sum.at[i] = fmaf(output.at[i], weight, sum.at[i]);
      }
    });
  }
  row.store(residual + token * WIDTH);
  row.normalise(factor, eps, shared_memory<WarpSums>());
  row.store(normed + token * WIDTH);
}
