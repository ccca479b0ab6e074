// Samples with top-p or min-p but no top-k, without finding the cut. Needs the parameter TOKENIZER_SIZE.
//
// The winner among the ids that stay is the first in the order of noisy scores that stays. So the best of the slices'
// winners is tested against top-p, which it passes with that probability. If it fails, so does every worse id, and the
// draw is repeated among the better ones. Sums have a fixed order, so the result is repeatable.
#pragma once

#include "sample/slice_draw.cuh"

// It lives in shared memory, and the whole block calls each function. `slice_ranks` has each slice's best rank.
struct Nucleus {
  static constexpr int WARPS = THREADS / WARP;
  static constexpr int LOADS = 4;  // the slices that a warp has in flight

  u64 winners[SLICES];  // of each slice, or 0 if none of its ids stays
  u64 stale[SLICES];    // the noisy rank of a winner that no longer stays, or else 0
  u64 reductions[2][WARPS];
  float sums[2][WARPS];

  __device__ int sample(const Sample& sample, const float* scores, const SliceDraw* draws, const u64* slice_ranks,
                        u64 best) {
    const NoisyRank noisy(sample, score_of(best));
    float total = 0.0f;
    for (int slice = threadIdx.x; slice < SLICES; slice += THREADS) {
      const SliceDraw draw = draws[slice];
      winners[slice] = draw.winner;
      total += draw.weight * expf(noisy.log_weight(slice_ranks[slice]));
    }
    total = block_reduce(total, sums[0], Sum{});

    for (u64 floor = 0;;) {
      auto stays = [&](u64 rank) { return rank > floor && expf(noisy.log_weight(rank)) >= sample.min_p; };
      const int id = draw(scores, slice_ranks, best, noisy, stays);
      if (sample.top_p >= 1.0f || id == id_of(best)) {
        return id;
      }
      floor = rank_of(scores[id], id);
      if (weight_ahead(floor, scores, slice_ranks, noisy) < sample.top_p * total) {
        return id;
      }
    }
  }

  // A slice whose winner does not stay is drawn from again only if that winner beat all that do. `best` stays.
  template <class Stays>
  __device__ int draw(const float* scores, const u64* slice_ranks, u64 best, const NoisyRank& noisy, Stays stays) {
    u64 leader = noisy(best);
    for (int slice = threadIdx.x; slice < SLICES; slice += THREADS) {
      const u64 winner = winners[slice];
      const u64 noisy_rank = winner && stays(slice_ranks[slice]) ? noisy(winner) : 0;
      stale[slice] = stays(winner) ? 0 : noisy_rank;
      leader = Max{}(leader, stays(winner) ? noisy_rank : 0);
    }
    leader = block_reduce(leader, reductions[0], Max{});

    for (int slice = warp_index(); slice < SLICES; slice += WARPS) {
      if (stale[slice] > leader) {
        const int first = slice * SLICE + lane_index() * VECTOR;
        const u64 winner = draw_in_slice(load_scores(scores, first), first, noisy, stays);
        leader = Max{}(leader, noisy(winner));
        if (lane_index() == 0) {
          winners[slice] = winner;
        }
      }
    }
    return id_of(block_reduce(leader, reductions[1], Max{}));
  }

  // The weight of the ids that rank above `rank`.
  __device__ float weight_ahead(u64 rank, const float* scores, const u64* slice_ranks, const NoisyRank& noisy) {
    float sum = 0.0f;
    for (int base = warp_index(); base < SLICES; base += LOADS * WARPS) {
      Vector runs[LOADS];
      int firsts[LOADS];
#pragma unroll
      for (int i = 0; i < LOADS; ++i) {
        const int slice = base + i * WARPS;
        const bool live = slice < SLICES && slice_ranks[slice] > rank;
        firsts[i] = live ? slice * SLICE + lane_index() * VECTOR : TOKENIZER_SIZE;
        runs[i] = load_scores(scores, firsts[i]);
      }
      float part = 0.0f;
#pragma unroll
      for (int i = 0; i < LOADS; ++i) {
        if (firsts[i] < TOKENIZER_SIZE) {
          part += weight_above(rank, runs[i], firsts[i], noisy.best, noisy.temperature);
        }
      }
      sum += part;
    }
    return block_reduce(sum, sums[1], Sum{});
  }
};
