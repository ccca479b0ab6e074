// Routes a pass's tokens, sorts their (token, expert) pairs by expert, and cuts each expert's into groups.
//
// Parameters: WIDTH, and those of moe/top_k.cuh.
// Grid: (tokens / WARPS, 1 or 2). A warp routes one token, or in the grid's second row normalises its residual stream.
//
// A pair's sorted position is its expert's start plus its *rank* among that expert's pairs. Ranks vary from run to run,
// and no result depends on them. A shared expert's pairs follow all others, in the order of their tokens.

#include "moe/top_k.cuh"

constexpr int WARPS = THREADS / WARP;

// Each has a sector of its own, as atomics on one sector take turns.
struct __align__(32) Counter {
  int value;
};

// Both are zero between kernels.
struct Counters {
  Counter pairs[EXPERTS];
  Counter blocks;
};

struct Shared {
  u64 warp_sums[WARPS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// If `permuted`, the columns are in the order of gemm/swizzled_inputs.cuh.
__device__ inline void normalise(const float* row, const float* factor, float eps, bool permuted, bf16* normed) {
  float squares = 0.0f;
#pragma unroll 8
  for (int column = lane_index() * VECTOR; column < WIDTH; column += WARP * VECTOR) {
    squares += Vector::load(row + column).sum_of_squares();
  }
  const float scale = rsqrtf(warp_sum(squares) / WIDTH + eps);
#pragma unroll 4
  for (int column = lane_index() * VECTOR; column < WIDTH; column += WARP * VECTOR) {
    const int first = permuted ? column - lane_index() % ROW_LANES * (VECTOR - 2) : column;
    Vector run;
#pragma unroll
    for (int pair = 0; pair < VECTOR / 2; ++pair) {
      const int source = first + pair * (permuted ? VECTOR : 2);
      const float2 values = load_as<float2>(row + source);
      const float2 factors = load_as<float2>(factor + source);
      run.at[2 * pair] = values.x * factors.x;
      run.at[2 * pair + 1] = values.y * factors.y;
    }
    (run * scale).store(normed + column);
  }
}

// Returns whether every other block has counted its pairs.
__device__ inline bool arrive_last(Counters& counters) {
  __syncthreads();
  bool last = false;
  if (threadIdx.x == 0) {
    __threadfence();
    last = atomicAdd(&counters.blocks.value, 1) == gridDim.x - 1;
    if (last) {
      __threadfence();
      counters.blocks.value = 0;
    }
  }
  return __syncthreads_or(last);
}

// Cuts an expert's pairs into the fewest groups, of about one size.
__device__ inline void cut(Group all, int group_pairs, Group* groups) {
  constexpr int GRAIN = 16;
  for (int left = ceil_div(all.pairs, group_pairs); left > 0; --left) {
    const int pairs = min(min(ceil_div(all.pairs, left * GRAIN) * GRAIN, group_pairs), all.pairs);
    *groups++ = {all.expert, all.first, pairs, all.members};
    all = {all.expert, all.first + pairs, all.pairs - pairs, all.members + pairs};
  }
}

// A prefix sum over the experts, of their pairs in the low half and their groups in the high. Returns the groups.
__device__ inline int group_experts(Counters& counters, int tokens, int group_pairs, int* starts, Group* groups) {
  Shared& shared = shared_memory<Shared>();
  u64 total = 0;
  for (int first = 0; first < EXPERTS; first += THREADS) {
    const int expert = first + threadIdx.x;
    const int pairs = expert < EXPERTS ? __ldcg(&counters.pairs[expert].value) : 0;
    const u64 own = u64(ceil_div(pairs, group_pairs)) << 32 | pairs;
    const u64 through = warp_inclusive_sum(own);
    if (lane_index() == WARP - 1) {
      shared.warp_sums[warp_index()] = through;
    }
    __syncthreads();
    u64 before = total + through - own;
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) {
      before += warp < warp_index() ? shared.warp_sums[warp] : 0;
      total += shared.warp_sums[warp];
    }
    __syncthreads();
    if (expert < EXPERTS) {
      counters.pairs[expert].value = 0;
      starts[expert] = u32(before);
      cut({expert, int(before), pairs, expert * tokens}, group_pairs, groups + (before >> 32));
    }
  }
  return total >> 32;
}

// `members` has room for all tokens under each expert, and last under the shared one.
extern "C" __global__ void __launch_bounds__(THREADS)
    moe_sort(const float* scores, int tokens, Choices* choices, Counters* counters, int* ranks, int* starts,
             int* members, Group* groups, int max_groups, int group_pairs, int with_shared, const float* residual,
             const float* factor, float eps, bf16* normed, int permuted, const RoutingTable* table) {
  pdl_launch_dependents();
  pdl_wait();
  const int token = blockIdx.x * WARPS + warp_index();
  if (blockIdx.y > 0) {
    if (token < tokens) {
      normalise(residual + u64(token) * WIDTH, factor, eps, permuted, normed + u64(token) * WIDTH);
    }
    return;
  }
  if (token < tokens) {
    const int expert = Routing{scores, table}.choose(token, choices[token]).expert;
    if (lane_index() < TOP_K) {
      const int rank = atomicAdd(&counters->pairs[expert].value, 1);
      ranks[token * TOP_K + lane_index()] = rank;
      members[expert * tokens + rank] = token;
    } else if (lane_index() == TOP_K) {
      members[EXPERTS * tokens + token] = token;
    }
  }
  if (!arrive_last(*counters)) {
    return;
  }

  const int shared_groups = with_shared * ceil_div(tokens, group_pairs);
  const int used = shared_groups + group_experts(*counters, tokens, group_pairs, starts, groups + shared_groups);
  for (int group = threadIdx.x; group < shared_groups; group += THREADS) {
    const int first = group * group_pairs;
    groups[group] = {SHARED_EXPERT, tokens * TOP_K + first, min(tokens - first, group_pairs), EXPERTS * tokens + first};
  }
  for (int group = used + threadIdx.x; group < max_groups; group += THREADS) {
    groups[group] = {};
  }
}
