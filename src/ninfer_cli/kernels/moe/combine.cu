// Adds the weighted outputs of a token's pairs and of any shared expert to the residual stream, and normalises the sum.
//
// Parameters: WIDTH, TOP_K, HAS_SHARED.
// Grid: (tokens). The rows of `sorted` are at the positions that moe/sort.cu describes.

#include "moe/common.cuh"
#include "common/row_norm.cuh"

static_assert(sizeof(WarpSums) <= SHARED_BYTES);

extern "C" __global__ void __launch_bounds__(THREADS)
    moe_combine(const Choice* choices, const int* ranks, const int* starts, const bf16* sorted, float* residual,
                const float* factor, float eps, bf16* normed) {
  pdl_launch_dependents();
  const u64 token = blockIdx.x;
  float weights[TOP_K + HAS_SHARED];
  int positions[TOP_K + HAS_SHARED];
#pragma unroll
  for (int choice = 0; choice < TOP_K + HAS_SHARED; ++choice) {  // before the wait, as gemm/grouped.cu allows
    const Choice chosen = choices[token * (TOP_K + 1) + choice];
    weights[choice] = chosen.weight;
    positions[choice] =
        choice < TOP_K ? starts[chosen.expert] + ranks[token * TOP_K + choice] : gridDim.x * TOP_K + token;
  }
  pdl_wait();
  BlockRow row;
  row.load(residual + token * WIDTH);
#pragma unroll
  for (int choice = 0; choice < TOP_K + HAS_SHARED; ++choice) {
    const bf16* own = sorted + u64(positions[choice]) * WIDTH;
    row.each([&](Vector& sum, int column) {
      const Vector output = Vector::load(own + column);
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) {
        sum.at[i] = fmaf(output.at[i], weights[choice], sum.at[i]);
      }
    });
  }
  row.store(residual + token * WIDTH);
  row.normalise(factor, eps, shared_memory<WarpSums>());
  row.store(normed + token * WIDTH);
}
