// The multistage cp.async pipeline of attention. While warps read one load, STAGES - 1 more are in flight.
#pragma once

#include "attention/tile_loader.cuh"

struct Pipeline {
  KvTile buffers[STAGES];

  // Starts the first loads and does the PDL wait. Tiles from earlier passes may load before it.
  __device__ void start(TileLoader& loader) {
    const BlockInfo& block = loader.block;
    if (SLICED || block.first_key_of(min(STAGES / 2, block.tiles) - 1) + BLOCK_N > block.span.start) {
      pdl_wait();
    }
#pragma unroll 1
    for (int load = 0; load < STAGES - 1; ++load) {
      loader.load_async(buffers[load], load);
    }
    pdl_wait();
  }

  // Waits for a load, with a barrier, and starts a later one in the buffer that has become free.
  __device__ const KvTile& acquire(TileLoader& loader, int load) {
    cp_async_wait<STAGES - 2>();
    __syncthreads();
    loader.load_async(buffers[u32(load + STAGES - 1) % STAGES], load + STAGES - 1);
    return buffers[u32(load) % STAGES];
  }
};
