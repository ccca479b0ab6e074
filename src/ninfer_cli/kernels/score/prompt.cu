// For each row of a prompt's logits, the logprob and the place of the token that follows, and the `top` best ids.
// `PromptLogprobs` in ops/readout.py defines them.
//
// Parameters: TOKENIZER_SIZE, STRIDE (of a row of logits), MAX_TOP_LOGPROBS.
// Grid: (rows). A warp takes one slice of the row at a time.

#include "sample/logprobs.cuh"

struct PromptLogprobs {
  Logprobs logprobs;
  int place;  // from 1
};

struct Shared {
  TopK top_k;
  float sums[THREADS / WARP];
  int counts[THREADS / WARP];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

extern "C" __global__ void __launch_bounds__(THREADS)
    score_prompt(const float* all_logits, const Token* tokens, int top, PromptLogprobs* results) {
  pdl_wait();
  Shared& shared = shared_memory<Shared>();
  const float* logits = all_logits + u64(blockIdx.x) * STRIDE;
  const int target = tokens[blockIdx.x].next;
  const u64 target_rank = rank_of(logits[target], target);

  int better = 0;
  for (int slice = warp_index(); slice < SLICES; slice += THREADS / WARP) {
    const int first = slice * SLICE + lane_index() * VECTOR;
    u64 best = 0;
    if (first < TOKENIZER_SIZE) {
      const Vector run = Vector::load(logits + first);
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) {
        if (first + i < TOKENIZER_SIZE) {
          const u64 rank = isfinite(run.at[i]) ? rank_of(run.at[i], first + i) : NOT_FINITE_RANK;
          best = Max{}(best, rank);
          better += rank > target_rank;
        }
      }
    }
    best = warp_reduce<WARP>(best, Max{});
    if (lane_index() == 0) {
      shared.top_k.slice_ranks[slice] = best;
    }
  }
  better = block_reduce(better, shared.counts, Sum{});

  PromptLogprobs& result = results[blockIdx.x];
  write_logprobs(result.logprobs, logits, target, top, 1.0f, shared.top_k, shared.sums);
  if (threadIdx.x == 0) {
    result.place = 1 + better;
  }
}
