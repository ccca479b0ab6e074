// KL(p || q) for each row, where p is a baseline's distribution and q this model's. Both have been through
// score/targets.cu.
//
// Parameters: TOKENIZER_SIZE.
// Grid: (rows).
//
// The terms are p log(p / q) + q - p. The last two sum to zero, and cancel the rounding of both log-sum-exps to first
// order, which would otherwise swamp the divergence of two close models.

#include "score/common.cuh"

struct Shared {
  float sums[THREADS / WARP];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

extern "C" __global__ void __launch_bounds__(THREADS)
    score_divergence(const float* logits, int stride, RowScore* scores, const float* baseline_logits,
                     int baseline_stride, const RowScore* baseline_scores) {
  pdl_launch_dependents();
  const float* p_row = own_row(baseline_logits, baseline_stride);
  const float* q_row = own_row(logits, stride);
  pdl_wait();

  const float p_logsumexp = baseline_scores[blockIdx.x].logsumexp;
  const float q_logsumexp = scores[blockIdx.x].logsumexp;
  float sum = 0.0f;
  for (int first = threadIdx.x * VECTOR; first < TOKENIZER_SIZE; first += BLOCK_STEP) {
    const Vector p_run = Vector::load(p_row + first);
    const Vector q_run = Vector::load(q_row + first);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      if (first + i < TOKENIZER_SIZE) {
        const float log_p = p_run.at[i] - p_logsumexp;
        const float log_q = q_run.at[i] - q_logsumexp;
        const float p = expf(log_p);
        const float q = expf(log_q);
        sum += fmaf(p, log_p - log_q, q - p);
      }
    }
  }
  const float divergence = block_reduce(sum, shared_memory<Shared>().sums, Sum{});
  if (threadIdx.x == 0) {
    scores[blockIdx.x].divergence = divergence;
  }
}
