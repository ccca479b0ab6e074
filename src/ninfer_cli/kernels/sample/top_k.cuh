// Lists a row's top-k in order, given the best rank of each slice. A slice is searched again when its best is removed.
#pragma once

#include "sample/slices.cuh"

static_assert(THREADS >= SLICE);

// It lives in shared memory, and the whole block calls each function.
struct TopK {
  u64 slice_ranks[SLICES];
  u64 reductions[2][THREADS / WARP];

  __device__ void load(const u64* ranks) {
    for (int slice = threadIdx.x; slice < SLICES; slice += THREADS) {
      slice_ranks[slice] = ranks[slice];
    }
  }

  // Returns the best remaining rank, or 0 if none is left.
  __device__ u64 best() {
    __syncthreads();
    u64 best = 0;
    for (int slice = threadIdx.x; slice < SLICES; slice += THREADS) {
      best = Max{}(best, slice_ranks[slice]);
    }
    return block_reduce(best, reductions[0], Max{});
  }

  // rank_at(index) is the rank of the row's entry `index`.
  template <class RankAt>
  __device__ void remove(u64 taken, RankAt rank_at) {
    const int slice = taken ? id_of(taken) / SLICE : 0;
    const int index = slice * SLICE + threadIdx.x;
    const u64 rank = threadIdx.x < SLICE && index < TOKENIZER_SIZE ? rank_at(index) : 0;
    const u64 next = block_reduce(rank < taken ? rank : 0, reductions[1], Max{});
    if (threadIdx.x == 0) {
      slice_ranks[slice] = next;
    }
  }
};
