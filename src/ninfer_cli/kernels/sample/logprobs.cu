// The log probabilities of a drawn token and of the best ones, as `Odds` in ops/batch.py defines them.
//
// Parameters: PUBLIC_TOKENS, STRIDE (of a row of scores), MOST_LISTED.
// Grid: (draws).

#include "sample/ranking.cuh"

struct Odds {
  float log_probability;
  int listed;
  int ids[MOST_LISTED];
  float log_probabilities[MOST_LISTED];
};

struct Shared {
  Ranking ranking;
  float sums[THREADS / WARP];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

extern "C" __global__ void __launch_bounds__(THREADS)
    sample_logprobs(const Draw* draws, const float* all_scores, const u64* slice_ranks, const int* tokens, Odds* all_odds) {
  wait_for_previous_kernel();
  Shared& shared = shared_memory<Shared>();
  const Draw draw = draws[blockIdx.x];
  const float* scores = all_scores + u64(blockIdx.x) * STRIDE;
  const int token = tokens[blockIdx.x];
  Odds& odds = all_odds[blockIdx.x];
  if (draw.top_logprobs == NO_ODDS || token < 0) {
    odds.listed = NO_ODDS;
    return;
  }
  shared.ranking.load(slice_ranks + blockIdx.x * SLICES);
  u64 rank = shared.ranking.best();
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
    shared.ranking.strike_out(rank, [&](int id) { return rank_of(scores[id], id); });
    rank = shared.ranking.best();
  }
  if (threadIdx.x == 0) {
    odds.log_probability = (scores[token] - best) / temperature - log_total;
    odds.listed = listed;
  }
}
