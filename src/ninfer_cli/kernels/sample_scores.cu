// Subtracts the penalties from the logits in place, and finds each slice's best rank.
//
// Parameters: PUBLIC_TOKENS, STRIDE (of a row of logits and of counts).
// Grid: (slices / warps, draws). A warp takes a slice.

#include "ranks.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    sample_scores(const Draw* draws, const int* counts, float* logits, u64* slice_ranks) {
  release_next_kernel();
  const Draw draw = draws[blockIdx.y];
  const int slice = blockIdx.x * (THREADS / WARP) + warp_index();
  const int first = slice * SLICE + lane_index() * VECTOR;
  const bool penalised = draw.presence_penalty != 0.0f || draw.frequency_penalty != 0.0f;
  Vector penalties = {};
  if (penalised && first < PUBLIC_TOKENS) {
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      const int count = counts[u64(draw.slot) * STRIDE + first + i];
      penalties.at[i] = count > 0 ? draw.presence_penalty + count * draw.frequency_penalty : 0.0f;
    }
  }
  wait_for_previous_kernel();

  u64 best = 0;
  if (first < PUBLIC_TOKENS) {
    float* run = logits + u64(blockIdx.y) * STRIDE + first;
    Vector scores = Vector::load(run);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      scores.at[i] -= penalties.at[i];
      if (first + i < PUBLIC_TOKENS) {
        best = Largest{}(best, isfinite(scores.at[i]) ? rank_of(scores.at[i], first + i) : NOT_FINITE_RANK);
      }
    }
    if (penalised) {
      scores.store(run);
    }
  }
  best = reduce_lanes<WARP>(best, Largest{});
  if (lane_index() == 0 && slice < SLICES) {
    slice_ranks[blockIdx.y * SLICES + slice] = best;
  }
}
