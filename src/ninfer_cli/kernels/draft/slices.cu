// Finds the best rank of each slice of a drafter's logits.
//
// Parameters: TOKENIZER_SIZE, STRIDE, VOCABULARY.
// Grid: (slices / warps, rows). A warp takes a slice.

#include "draft/head.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    draft_slices(const float* logits, const int* ids, u64* slice_ranks) {
  pdl_launch_dependents();
  pdl_wait();
  const int slice = blockIdx.x * (THREADS / WARP) + warp_index();
  const int first = slice * SLICE + lane_index() * VECTOR;
  u64 best = 0;
  if (first < TOKENIZER_SIZE) {
    const Vector run = Vector::load(logits + u64(blockIdx.y) * STRIDE + first);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      if (first + i < TOKENIZER_SIZE) {
        best = Max{}(best, draft_rank(run.at[i], first + i, ids));
      }
    }
  }
  best = warp_reduce<WARP>(best, Max{});
  if (lane_index() == 0 && slice < SLICES) {
    slice_ranks[blockIdx.y * SLICES + slice] = best;
  }
}
