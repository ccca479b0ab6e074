// The log probabilities of a drawn token and of the best ones, as `Odds` in ops/batch.py defines them.
//
// Parameters: PUBLIC_TOKENS, STRIDE (of a row of scores), MOST_LISTED.
// Grid: (draws). The best id is that of the best slice, which is then searched for its next best, and so on.

#include "ranks.cuh"

constexpr int WARPS = THREADS / WARP;
static_assert(THREADS >= SLICE);

struct Odds {
  float log_probability;
  int listed;
  int ids[MOST_LISTED];
  float log_probabilities[MOST_LISTED];
};

struct Shared {
  u64 slice_ranks[SLICES];
  u64 reductions[2][WARPS];
  float sums[WARPS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

__device__ inline u64 best_rank(Shared& shared) {
  __syncthreads();
  u64 best = 0;
  for (int slice = threadIdx.x; slice < SLICES; slice += THREADS) {
    best = Largest{}(best, shared.slice_ranks[slice]);
  }
  return reduce_block(best, shared.reductions[0], Largest{});
}

// Gives the slice of `taken` the best rank below it.
__device__ inline void strike_out(u64 taken, const float* scores, Shared& shared) {
  const int slice = id_of(taken) / SLICE;
  const int id = slice * SLICE + threadIdx.x;
  const u64 rank = threadIdx.x < SLICE && id < PUBLIC_TOKENS ? rank_of(scores[id], id) : 0;
  const u64 next = reduce_block(rank < taken ? rank : 0, shared.reductions[1], Largest{});
  if (threadIdx.x == 0) {
    shared.slice_ranks[slice] = next;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    sample_odds(const Draw* draws, const float* all_scores, const u64* slice_ranks, const int* tokens, Odds* all_odds) {
  wait_for_previous_kernel();
  Shared& shared = shared_memory<Shared>();
  const Draw draw = draws[blockIdx.x];
  const float* scores = all_scores + u64(blockIdx.x) * STRIDE;
  const int token = tokens[blockIdx.x];
  Odds& odds = all_odds[blockIdx.x];
  if (draw.top_logprobs == NO_ODDS || token == NOT_FINITE) {
    odds.listed = NO_ODDS;
    return;
  }
  for (int slice = threadIdx.x; slice < SLICES; slice += THREADS) {
    shared.slice_ranks[slice] = slice_ranks[blockIdx.x * SLICES + slice];
  }
  u64 rank = best_rank(shared);
  const float best = score_of(rank);
  const float temperature = draw.temperature == 0.0f ? 1.0f : draw.temperature;

  float sum = 0.0f;
  for (int first = threadIdx.x * VECTOR; first < PUBLIC_TOKENS; first += THREADS * VECTOR) {
    const Vector run = Vector::load(scores + first);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      sum += first + i < PUBLIC_TOKENS ? expf((run.at[i] - best) / temperature) : 0.0f;
    }
  }
  const float log_total = logf(reduce_block(sum, shared.sums, Sum{}));

  int listed = 0;
  while (listed < draw.top_logprobs && isfinite(score_of(rank))) {
    if (threadIdx.x == 0) {
      odds.ids[listed] = id_of(rank);
      odds.log_probabilities[listed] = (score_of(rank) - best) / temperature - log_total;
    }
    ++listed;
    strike_out(rank, scores, shared);
    rank = best_rank(shared);
  }
  if (threadIdx.x == 0) {
    odds.log_probability = (scores[token] - best) / temperature - log_total;
    odds.listed = listed;
  }
}
