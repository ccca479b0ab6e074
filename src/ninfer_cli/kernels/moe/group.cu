// Sorts a pass's (token, expert) pairs by expert, and cuts each expert's into groups for gemm/grouped.cu.
//
// Parameters: EXPERTS, TOP_K, GROUP_PAIRS (the size of a full group).
// Grid: (1). The order within an expert's pairs varies from run to run, and no result depends on it.

#include "moe/common.cuh"

struct Shared {
  int counts[EXPERTS];
  int next_positions[EXPERTS];
  int first_groups[EXPERTS];
  int groups;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// One warp's prefix sum turns the counts into each expert's first position and first group.
__device__ inline void find_starts(Shared& shared) {
  int positions = 0;
  int groups = 0;
  for (int first = 0; first < EXPERTS; first += WARP) {
    const int expert = first + lane_index();
    const int count = expert < EXPERTS ? shared.counts[expert] : 0;
    const int positions_through = positions + warp_inclusive_sum(count);
    const int groups_through = groups + warp_inclusive_sum(ceil_div(count, GROUP_PAIRS));
    if (expert < EXPERTS) {
      shared.next_positions[expert] = positions_through - count;
      shared.first_groups[expert] = groups_through - ceil_div(count, GROUP_PAIRS);
    }
    positions = __shfl_sync(ALL_LANES, positions_through, WARP - 1);
    groups = __shfl_sync(ALL_LANES, groups_through, WARP - 1);
  }
  if (lane_index() == 0) {
    shared.groups = groups;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    moe_group(const Choice* choices, int tokens, int max_groups, int* positions, Group* groups) {
  pdl_launch_dependents();
  Shared& shared = shared_memory<Shared>();
  auto expert_of = [&](u32 pair) { return choices[pair / TOP_K * (TOP_K + 1) + pair % TOP_K].expert; };
  for (int expert = threadIdx.x; expert < EXPERTS; expert += THREADS) {
    shared.counts[expert] = 0;
  }
  __syncthreads();
  pdl_wait();

#pragma unroll 8
  for (int pair = threadIdx.x; pair < tokens * TOP_K; pair += THREADS) {
    atomicAdd(&shared.counts[expert_of(pair)], 1);
  }
  __syncthreads();
  if (warp_index() == 0) {
    find_starts(shared);
  }
  __syncthreads();

  for (int expert = threadIdx.x; expert < EXPERTS; expert += THREADS) {
    Group* own = groups + shared.first_groups[expert];
    for (int done = 0; done < shared.counts[expert]; done += GROUP_PAIRS) {
      *own++ = {expert, shared.next_positions[expert] + done, min(shared.counts[expert] - done, GROUP_PAIRS)};
    }
  }
  for (int group = shared.groups + threadIdx.x; group < max_groups; group += THREADS) {
    groups[group] = {};
  }
  __syncthreads();
#pragma unroll 8
  for (int pair = threadIdx.x; pair < tokens * TOP_K; pair += THREADS) {
    positions[pair] = atomicAdd(&shared.next_positions[expert_of(pair)], 1);
  }
}
