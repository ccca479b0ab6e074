// Finds each row's best id, its log-sum-exp, and the logprob of its target.
//
// Parameters: TOKENIZER_SIZE.
// Grid: (rows). A row is read twice, first for its best logit and then for the sum relative to that.

#include "sample/slices.cuh"
#include "score/common.cuh"

struct Shared {
  u64 ranks[THREADS / WARP];
  float sums[THREADS / WARP];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

__device__ inline u64 own_best_rank(const float* row) {
  u64 best = 0;
  for (int first = threadIdx.x * VECTOR; first < TOKENIZER_SIZE; first += BLOCK_STEP) {
    const Vector run = Vector::load(row + first);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      if (first + i < TOKENIZER_SIZE) {
        best = Max{}(best, isfinite(run.at[i]) ? rank_of(run.at[i], first + i) : NOT_FINITE_RANK);
      }
    }
  }
  return best;
}

__device__ inline float own_weight(const float* row, float best) {
  float weight = 0.0f;
  for (int first = threadIdx.x * VECTOR; first < TOKENIZER_SIZE; first += BLOCK_STEP) {
    const Vector run = Vector::load(row + first);
    float run_weight = 0.0f;  // summed apart, so that fewer small terms are rounded against a large sum
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      if (first + i < TOKENIZER_SIZE) {
        run_weight += expf(run.at[i] - best);
      }
    }
    weight += run_weight;
  }
  return weight;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    score_targets(const float* logits, int stride, const int* targets, RowScore* scores) {
  pdl_launch_dependents();
  Shared& shared = shared_memory<Shared>();
  const float* row = own_row(logits, stride);
  pdl_wait();

  const u64 best_rank = block_reduce(own_best_rank(row), shared.ranks, Max{});
  const float best = score_of(best_rank);  // NOT_FINITE_RANK gives a NaN, which reaches every result
  const float log_weight = logf(block_reduce(own_weight(row, best), shared.sums, Sum{}));
  if (threadIdx.x == 0) {
    const float target = row[targets[blockIdx.x]];
    scores[blockIdx.x] = RowScore{target - best - log_weight, id_of(best_rank), best + log_weight, 0.0f};
  }
}
