// Copies weight tiles to shared memory by TMA.
#pragma once

#include "arch/ptx/tma.cuh"

// Arrives at the barrier, and copies the TILES tiles of a strip from `first`, a multiple of TILES, as a `TileRange`.
// One thread calls this.
template <class Format, int TILES>
__device__ inline void tma_load_tiles(Mbarrier& barrier, u8* target, const u8* strip, u32 first) {
  using Range = TileRange<Format>;
  barrier.arrive_expect_tx(Range::bytes(TILES));
  if constexpr (TILES % Range::UNIT == 0) {
    barrier.tma_load(target, strip + Range::bytes(first), Range::bytes(TILES));
  } else {
    static_assert(Range::UNIT % TILES == 0);
    barrier.tma_load(target, strip + Range::header_at(first), Format::HEADER_BYTES);
    barrier.tma_load(target + Format::HEADER_BYTES, strip + Range::tile_at(first), TILES * Format::BYTES);
  }
}
