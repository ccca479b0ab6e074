// The multistage cp.async pipelines of attention. Needs the parameters of attention/flash.cu.
//
// While warps read one load, STAGES - 1 more are in flight. `acquire` waits for a load, with a barrier, and starts a
// later one in the buffer that has become free.
#pragma once

#include "attention/tile_loader.cuh"

// Warps read a tile where it lands.
struct Pipeline {
  KvTile buffers[STAGES];

  __device__ const KvTile& acquire(TileLoader& loader, int load) {
    cp_async_wait<STAGES - 2>();
    __syncthreads();
    loader.load_async(buffers[u32(load + STAGES - 1) % STAGES], load + STAGES - 1);
    return buffers[u32(load) % STAGES];
  }
};

// The block dequantises a tile once for all its warps, which frees the tile's buffer at once.
template <class Codec>
struct DequantisingPipeline {
  KvTile buffers[STAGES - 1];
  Bf16Kv::Tile<BLOCK_N> operands[1];

  // Neighbouring threads take neighbouring rows, whose padding keeps them in different banks.
  __device__ const auto& acquire(TileLoader& loader, int load) {
    KvTile& buffer = buffers[u32(load) % (STAGES - 1)];
    const int valid = loader.block.keys - loader.block.first_key_of(load / 2);
    cp_async_wait<STAGES - 2>();
    __syncthreads();
    Codec::with_plane(buffer[0], load % 2, [&](auto plane, const auto& codes) {
      constexpr int TASKS = BLOCK_N * plane.PIECES;
#pragma unroll 2
      for (int first = 0; first < TASKS; first += THREADS) {
        const u32 task = first + threadIdx.x;
        const int row = (THREADS % BLOCK_N == 0 ? threadIdx.x : task) % BLOCK_N;
        if (TASKS % THREADS == 0 || task < TASKS) {
          plane.dequantise(codes, row, task / BLOCK_N, valid,
                           [&](int column, uint4 values) { store_as(&operands[0].rows[row][column], values); });
        }
      }
    });
    __syncthreads();
    loader.load_async(buffer, load + STAGES - 1);
    return operands;
  }
};
