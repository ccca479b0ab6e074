// Chooses a draft among its candidates, as `propose_best` in ops/drafting.py describes.
#pragma once

#include "common/pass.cuh"
#include "sample/noise.cuh"
#include "sample/rank.cuh"

// A whole warp calls this, each lane with candidate lane % CANDIDATES. Returns the number of the chosen one, which is
// valid even if scores are NaN.
__device__ inline int choose_candidate(float score, int id, const Sample& sample, int position) {
  const int own = lane_index() % CANDIDATES;
  const u64 rank = rank_of(score, own);
  const u64 best = warp_reduce<CANDIDATES>(rank, Max{});
  if (sample.temperature == 0.0f) {
    return id_of(best);
  }
  const float exponent = (score - score_of(best)) / sample.temperature;
  const float weight = expf(exponent);
  int better = 0;
  float weight_ahead = 0.0f;
#pragma unroll
  for (int other = 0; other < CANDIDATES; ++other) {
    const bool is_ahead = rank_of(__shfl_sync(ALL_LANES, score, other), other) > rank;
    const float its_weight = __shfl_sync(ALL_LANES, weight, other);
    better += is_ahead;
    weight_ahead += is_ahead ? its_weight : 0.0f;
  }
  const bool in_top_k = sample.top_k == 0 || better < sample.top_k;
  const float total = warp_sum<CANDIDATES>(in_top_k ? weight : 0.0f);
  const bool stays = better == 0 || (in_top_k && weight >= sample.min_p && weight_ahead < sample.top_p * total);
  const float noisy = exponent + Noise(sample.seed, position).gumbel(id);
  return id_of(warp_reduce<CANDIDATES>(stays ? rank_of(noisy, own) : 0, Max{}));
}
