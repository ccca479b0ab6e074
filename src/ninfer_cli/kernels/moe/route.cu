// Top-k routing as a kernel of its own, so that it is done once for each token.
//
// Parameters: those of moe/top_k.cuh. Grid: (tokens / warps).

#include "moe/top_k.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    moe_route(const float* scores, int tokens, Choices* choices, const RoutingTable* table) {
  pdl_launch_dependents();
  pdl_wait();
  const int token = blockIdx.x * (THREADS / WARP) + warp_index();
  if (token < tokens) {
    Routing{scores, table}.choose(token, choices[token]);
  }
}
