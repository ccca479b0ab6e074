// The logprobs of a sampled token and of the top ones, as `Logprobs` in ops/batch.py defines them.
//
// Parameters: TOKENIZER_SIZE, STRIDE (of a row of scores), MAX_TOP_LOGPROBS.
// Grid: (draws).

#include "sample/ranking.cuh"

struct Logprobs {
  float log_probability;
  int listed;
  int ids[MAX_TOP_LOGPROBS];
  float log_probabilities[MAX_TOP_LOGPROBS];
};

struct Shared {
  Ranking ranking;
  float sums[THREADS / WARP];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

extern "C" __global__ void __launch_bounds__(THREADS)
    sample_logprobs(const Draw* draws, const float* all_scores, const u64* slice_ranks, const int* tokens, Logprobs* all_logprobs) {
  pdl_wait();
  Shared& shared = shared_memory<Shared>();
  const Draw draw = draws[blockIdx.x];
  const float* scores = all_scores + u64(blockIdx.x) * STRIDE;
  const int token = tokens[blockIdx.x];
  Logprobs& logprobs = all_logprobs[blockIdx.x];
  if (draw.top_logprobs == NO_LOGPROBS || token < 0) {
    logprobs.listed = NO_LOGPROBS;
    return;
  }
  shared.ranking.load(slice_ranks + blockIdx.x * SLICES);
  u64 rank = shared.ranking.best();
  const float best = score_of(rank);
  const float temperature = draw.temperature == 0.0f ? 1.0f : draw.temperature;

  float sum = 0.0f;
  for (int first = threadIdx.x * VECTOR; first < TOKENIZER_SIZE; first += THREADS * VECTOR) {
    const Vector run = Vector::load(scores + first);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      sum += first + i < TOKENIZER_SIZE ? expf((run.at[i] - best) / temperature) : 0.0f;
    }
  }
  const float log_total = logf(block_reduce(sum, shared.sums, Sum{}));

  int listed = 0;
  while (listed < draw.top_logprobs && isfinite(score_of(rank))) {
    if (threadIdx.x == 0) {
      logprobs.ids[listed] = id_of(rank);
      logprobs.log_probabilities[listed] = (score_of(rank) - best) / temperature - log_total;
    }
    ++listed;
    shared.ranking.strike_out(rank, [&](int id) { return rank_of(scores[id], id); });
    rank = shared.ranking.best();
  }
  if (threadIdx.x == 0) {
    logprobs.log_probability = (scores[token] - best) / temperature - log_total;
    logprobs.listed = listed;
  }
}
