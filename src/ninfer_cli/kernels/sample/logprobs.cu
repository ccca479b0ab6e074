// The logprobs of a sampled token and of the top ones, as `Logprobs` in ops/batch.py defines them.
//
// Parameters: TOKENIZER_SIZE, STRIDE (of a row of scores), MAX_TOP_LOGPROBS.
// Grid: (samples).

#include "sample/top_k.cuh"

struct Logprobs {
  float logprob;
  int count;
  int top_ids[MAX_TOP_LOGPROBS];
  float top_values[MAX_TOP_LOGPROBS];
};

struct Shared {
  TopK top_k;
  float sums[THREADS / WARP];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

extern "C" __global__ void __launch_bounds__(THREADS)
    sample_logprobs(const Sample* samples, const float* all_scores, const u64* slice_ranks, const int* tokens,
                    Logprobs* all_logprobs) {
  pdl_wait();
  Shared& shared = shared_memory<Shared>();
  const Sample sample = samples[blockIdx.x];
  const float* scores = all_scores + u64(blockIdx.x) * STRIDE;
  const int token = tokens[blockIdx.x];
  Logprobs& logprobs = all_logprobs[blockIdx.x];
  if (sample.top_logprobs == NO_LOGPROBS || token < 0) {
    logprobs.count = NO_LOGPROBS;
    return;
  }
  shared.top_k.load(slice_ranks + blockIdx.x * SLICES);
  u64 rank = shared.top_k.best();
  const float best = score_of(rank);
  const float temperature = sample.temperature == 0.0f ? 1.0f : sample.temperature;

  float sum = 0.0f;
  for (int first = threadIdx.x * VECTOR; first < TOKENIZER_SIZE; first += THREADS * VECTOR) {
    const Vector run = Vector::load(scores + first);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      sum += first + i < TOKENIZER_SIZE ? expf((run.at[i] - best) / temperature) : 0.0f;
    }
  }
  const float logsumexp = logf(block_reduce(sum, shared.sums, Sum{}));

  int count = 0;
  while (count < sample.top_logprobs && isfinite(score_of(rank))) {
    if (threadIdx.x == 0) {
      logprobs.top_ids[count] = id_of(rank);
      logprobs.top_values[count] = (score_of(rank) - best) / temperature - logsumexp;
    }
    ++count;
    shared.top_k.remove(rank, [&](int id) { return rank_of(scores[id], id); });
    rank = shared.top_k.best();
  }
  if (threadIdx.x == 0) {
    logprobs.logprob = (scores[token] - best) / temperature - logsumexp;
    logprobs.count = count;
  }
}
