// The multistage cp.async pipeline of attention/flash.cu. Needs the parameters KV, WARPS_M, BLOCK_N and STAGES.
//
// Load 2i is the keys of tile i, and load 2i + 1 its values. While warps read one load, STAGES - 1 more are in flight,
// each in its own cp.async group. acquire(load, valid, prefetch) waits for a load, calls prefetch(a later load) once
// that has a free buffer, and returns a tile for the codec `Reader`.
#pragma once

#include "attention/kv_cache.cuh"

// Warps read a tile where it lands.
template <class Codec, bool DEQUANTISES>
struct Pipeline {
  using Reader = Codec;
  static constexpr int BUFFERS = STAGES;
  typename Codec::template Tile<BLOCK_N> buffers[BUFFERS];

  template <class Prefetch>
  __device__ const auto& acquire(int load, int /* valid */, Prefetch prefetch) {
    cp_async_wait<STAGES - 2>();
    __syncthreads();
    prefetch(load + STAGES - 1);
    cp_async_commit();
    return buffers[load % BUFFERS];
  }
};

// The block dequantises a tile once for all its warps, which frees the tile's buffer at once.
template <class Codec>
struct Pipeline<Codec, true> {
  using Reader = Bf16Kv;
  static constexpr int BUFFERS = STAGES - 1;
  typename Codec::template Tile<BLOCK_N> buffers[BUFFERS];
  Reader::Tile<BLOCK_N> operands;

  template <class Prefetch>
  __device__ const auto& acquire(int load, int valid, Prefetch prefetch) {
    cp_async_wait<STAGES - 2>();
    __syncthreads();
    Codec::dequantise(operands, buffers[load % BUFFERS], load % 2, valid);
    __syncthreads();
    prefetch(load + STAGES - 1);
    cp_async_commit();
    return operands;
  }
};

// The block dequantises where WARPS_N is 1, since every warp would otherwise decode every key.
using KvPipeline = Pipeline<KV, KV::QUANTISED && WARPS_M * WARP == THREADS>;
