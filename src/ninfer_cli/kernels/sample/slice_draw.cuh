// Without top-k every id is a candidate, so each slice first draws among its own. Needs the parameter TOKENIZER_SIZE.
#pragma once

#include "sample/noise.cuh"
#include "sample/slices.cuh"

struct __align__(16) SliceDraw {
  u64 winner;    // the rank of the slice's id with the best noisy score
  float weight;  // of all its ids, if the best of them weighs 1
};

__device__ inline bool draws_by_slice(const Sample& sample) {
  return sample.temperature > 0.0f && sample.top_k == 0;
}

// Ranks the ids of a row by their log weights plus Gumbel noise. `best` is the score that weighs 1.
struct NoisyRank {
  Noise noise;
  float best;
  float temperature;

  __device__ NoisyRank(const Sample& sample, float best)
      : noise(sample.seed, sample.position), best(best), temperature(sample.temperature) {}

  __device__ float log_weight(u64 rank) const {
    return (score_of(rank) - best) / temperature;
  }

  __device__ u64 operator()(u64 rank) const {
    return rank_of(log_weight(rank) + noise.gumbel(id_of(rank)), id_of(rank));
  }
};

// A warp calls this with a slice, of which this lane has the scores from id `first` on. Returns the rank of the id that
// wins among those that `stays(rank)`, or 0 if there is none.
template <class Stays>
__device__ inline u64 draw_in_slice(const Vector& scores, int first, const NoisyRank& noisy, Stays stays) {
  u64 own = 0, own_noisy = 0;
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) {
    const u64 rank = rank_of(scores.at[i], first + i);
    if (first + i < TOKENIZER_SIZE && scores.at[i] > minus_infinity() && stays(rank)) {
      const u64 noisy_rank = noisy(rank);
      own = noisy_rank > own_noisy ? rank : own;
      own_noisy = Max{}(own_noisy, noisy_rank);
    }
  }
  return warp_reduce<WARP>(own_noisy == warp_reduce<WARP>(own_noisy, Max{}) ? own : 0, Max{});
}

// The weight of this lane's ids that rank above `floor`.
__device__ inline float weight_above(u64 floor, const Vector& scores, int first, float best, float temperature) {
  const float scale = LOG2_E / temperature;
  float sum = 0.0f;
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) {
    const float score = scores.at[i];
    const bool above = score > score_of(floor) || (score == score_of(floor) && first + i < id_of(floor));
    sum += above && first + i < TOKENIZER_SIZE ? fast_exp2((score - best) * scale) : 0.0f;
  }
  return sum;
}
