// The logprobs of one token and of the top ones in a row of scores. Needs the parameters TOKENIZER_SIZE and
// MAX_TOP_LOGPROBS.
#pragma once

#include "sample/top_k.cuh"

struct Logprobs {
  float logprob;
  int count;
  int top_ids[MAX_TOP_LOGPROBS];
  float top_values[MAX_TOP_LOGPROBS];
};

// The whole block calls this, once `top_k` has the row's slices. NOT_FINITE_RANK in one gives a NaN and an empty list.
__device__ inline void write_logprobs(Logprobs& logprobs, const float* scores, int token, int top, float temperature,
                                      TopK& top_k, float (&sums)[THREADS / WARP]) {
  u64 rank = top_k.best();
  const float best = score_of(rank);

  float sum = 0.0f;
  for (int first = threadIdx.x * VECTOR; first < TOKENIZER_SIZE; first += THREADS * VECTOR) {
    const Vector run = Vector::load(scores + first);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      sum += first + i < TOKENIZER_SIZE ? expf((run.at[i] - best) / temperature) : 0.0f;
    }
  }
  const float logsumexp = logf(block_reduce(sum, sums, Sum{}));

  int count = 0;
  while (count < top && isfinite(score_of(rank))) {
    if (threadIdx.x == 0) {
      logprobs.top_ids[count] = id_of(rank);
      logprobs.top_values[count] = (score_of(rank) - best) / temperature - logsumexp;
    }
    ++count;
    top_k.remove(rank, [&](int id) { return rank_of(scores[id], id); });
    rank = top_k.best();
  }
  if (threadIdx.x == 0) {
    logprobs.logprob = (scores[token] - best) / temperature - logsumexp;
    logprobs.count = count;
  }
}
