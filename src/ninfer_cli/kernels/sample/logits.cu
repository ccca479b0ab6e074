// Applies penalties, biases and the mask to the logits in place, and finds each slice's best rank. Without top-k it
// also draws from each slice.
//
// Parameters: TOKENIZER_SIZE, STRIDE (of a row of `logits`, `counts` and `last_seen`).
// Grid: (slices / warps, samples). A warp takes a slice, and a lane eight ids, which is one byte of a mask.

#include "sample/slice_draw.cuh"

constexpr u32 ALL_ALLOWED = 0xff;

__device__ inline Vector penalties_from(int first, const Sample& sample, const int* all_counts, const Token* tokens,
                                        const Upcoming& upcoming) {
  int counts[VECTOR];
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) {
    counts[i] = all_counts[u64(sample.slot) * STRIDE + first + i];
  }
  for (int back = 0; back < sample.drafts_before; ++back) {
    const int draft = resolve(tokens[sample.row - back].id, upcoming);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      counts[i] += draft == first + i;
    }
  }
  Vector penalties;
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) {
    penalties.at[i] = counts[i] > 0 ? sample.presence_penalty + counts[i] * sample.frequency_penalty : 0.0f;
  }
  return penalties;
}

// Bit i of the result says that the id `first + i` is in the window of the repetition penalty.
__device__ inline u32 repeats_from(int first, const Sample& sample, const int* last_seen, const Token* tokens,
                                   const Upcoming& upcoming) {
  u32 repeats = 0;
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) {
    repeats |= u32(last_seen[u64(sample.slot) * STRIDE + first + i] > sample.window_start) << i;
  }
  for (int back = 0; back < min(sample.drafts_before, sample.position - sample.window_start); ++back) {
    const u32 offset = resolve(tokens[sample.row - back].id, upcoming) - first;
    repeats |= offset < VECTOR ? 1u << offset : 0;
  }
  return repeats;
}

__device__ inline float repeated(float logit, float penalty) {
  return logit > 0.0f ? logit / penalty : logit * penalty;
}

__device__ inline Vector biases_from(int first, const Sample& sample, const int* tables) {
  Vector biases = {};
  for (int entry = 0; entry < sample.biases; ++entry) {
    const Bias bias = reinterpret_cast<const Bias*>(tables + sample.biases_at)[entry];
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      biases.at[i] = bias.id == first + i ? bias.value : biases.at[i];
    }
  }
  return biases;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    sample_logits(const Sample* samples, const int* tables, const Token* tokens, const Upcoming* upcoming,
                  const int* counts, const int* last_seen, float* logits, u64* slice_ranks, SliceDraw* draws) {
  pdl_launch_dependents();
  const Sample sample = samples[blockIdx.y];
  const int slice = blockIdx.x * (THREADS / WARP) + warp_index();
  const int first = slice * SLICE + lane_index() * VECTOR;
  const bool inside = first < TOKENIZER_SIZE;
  const bool penalised = sample.presence_penalty != 0.0f || sample.frequency_penalty != 0.0f;
  const bool masked = sample.mask_at != NO_MASK;
  const Vector penalties =
      penalised && inside ? penalties_from(first, sample, counts, tokens, upcoming[sample.slot]) : Vector{};
  const bool has_window = sample.repetition_penalty != 1.0f;
  const u32 repeats = has_window && inside ? repeats_from(first, sample, last_seen, tokens, upcoming[sample.slot]) : 0;
  const Vector biases = biases_from(first, sample, tables);
  const u8* mask = reinterpret_cast<const u8*>(tables + sample.mask_at);
  const u32 allowed = masked && inside ? mask[first / VECTOR] : ALL_ALLOWED;
  pdl_wait();

  u64 best = 0;
  Vector scores = {};
  if (inside) {
    float* run = logits + u64(blockIdx.y) * STRIDE + first;
    scores = Vector::load(run);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      const float logit = repeats >> i & 1 ? repeated(scores.at[i], sample.repetition_penalty) : scores.at[i];
      const float score = logit - penalties.at[i] + biases.at[i];
      scores.at[i] = allowed >> i & 1 ? score : minus_infinity();
      if (first + i < TOKENIZER_SIZE) {
        best = Max{}(best, isfinite(score) ? rank_of(scores.at[i], first + i) : NOT_FINITE_RANK);
      }
    }
    if (penalised || repeats || masked || sample.biases > 0) {
      scores.store(run);
    }
  }
  best = warp_reduce<WARP>(best, Max{});
  if (lane_index() == 0 && slice < SLICES) {
    slice_ranks[blockIdx.y * SLICES + slice] = best;
  }

  if (draws_by_slice(sample) && slice < SLICES) {
    const u64 winner = draw_in_slice(scores, first, NoisyRank(sample, score_of(best)), [](u64) { return true; });
    const u64 masked_out = rank_of(minus_infinity(), 0);
    const float weight = warp_sum(weight_above(masked_out, scores, first, score_of(best), sample.temperature));
    if (lane_index() == 0) {
      draws[blockIdx.y * SLICES + slice] = {winner, weight};
    }
  }
}
