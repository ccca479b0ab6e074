// Starts the routed experts' own branch: normalises the residual stream once for the router and once for them, and
// clears the rows that they add to.
//
// Parameters: WIDTH.
// Grid: (tokens).

#include "common/row_norm.cuh"

static_assert(sizeof(WarpSums) <= SHARED_BYTES);

extern "C" __global__ void __launch_bounds__(THREADS)
    moe_branch_inputs(const float* residual, const float* router_factor, float router_eps, const float* expert_factor,
                      float expert_eps, bf16* router_rows, bf16* expert_rows, float* branch) {
  pdl_launch_dependents();
  BlockRow for_router;
  BlockRow for_experts;
  for_router.load(router_factor);
  for_experts.load(expert_factor);
  pdl_wait();
  const u64 start = u64(blockIdx.x) * WIDTH;
  BlockRow row = {};
  row.store(branch + start);
  row.load(residual + start);
  const float mean_square = row.mean_square(shared_memory<WarpSums>());
  for_router.multiply(row, rsqrtf(mean_square + router_eps));
  for_experts.multiply(row, rsqrtf(mean_square + expert_eps));
  for_router.store(router_rows + start);
  for_experts.store(expert_rows + start);
}
