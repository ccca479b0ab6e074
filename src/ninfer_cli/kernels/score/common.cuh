// Definitions shared by the scoring kernels. Needs the parameter TOKENIZER_SIZE.
//
// Logits are [rows, stride] of fp32, and a block takes one row. Only ids below TOKENIZER_SIZE have any probability.
#pragma once

// One row's results, as ops/cuda/scoring.py reads them.
struct __align__(16) RowScore {
  float logprob;  // of the target; NaN if one of those logits is not finite
  int best_id;
  float logsumexp;  // the log of the sum of exp(logit)
  float divergence;
};

constexpr int BLOCK_STEP = THREADS * VECTOR;

__device__ inline const float* own_row(const float* logits, int stride) {
  return logits + u64(blockIdx.x) * stride;
}
