// The multistage cp.async pipeline of attention/flash.cu. Needs the parameters KV, WARPS_M, BLOCK_N and STAGES.
//
// Load 2i is the keys of tile i, and load 2i + 1 its values. While warps read one load, STAGES - 1 more are in flight,
// each in its own cp.async group. acquire(load, valid, prefetch) waits for a load, calls prefetch(a later load) once
// that has a free buffer, and returns a tile for the codec `Reader`.
#pragma once

#include "attention/kv_cache.cuh"

// Warps read a tile where it lands.
template <class Codec, bool EXPANDS>
struct Ring {
  using Reader = Codec;
  static constexpr int SLOTS = STAGES;
  typename Codec::template Tile<BLOCK_N> slots[SLOTS];

  template <class Request>
  __device__ const auto& take(int turn, int /* valid */, Request request) {
    cp_async_wait<STAGES - 2>();
    __syncthreads();
    request(turn + STAGES - 1);
    cp_async_commit();
    return slots[turn % SLOTS];
  }
};

// The block dequantises a tile once for all its warps, which frees the tile's buffer at once.
template <class Codec>
struct Ring<Codec, true> {
  using Reader = Bf16Kv;
  static constexpr int SLOTS = STAGES - 1;
  typename Codec::template Tile<BLOCK_N> slots[SLOTS];
  Reader::Tile<BLOCK_N> operands;

  template <class Request>
  __device__ const auto& take(int turn, int valid, Request request) {
    cp_async_wait<STAGES - 2>();
    __syncthreads();
    Codec::expand(operands, slots[turn % SLOTS], turn % 2, valid);
    __syncthreads();
    request(turn + STAGES - 1);
    cp_async_commit();
    return operands;
  }
};

// The block dequantises where WARPS_N is 1, since every warp would otherwise decode every key.
using KvRing = Ring<KV, KV::CODED && WARPS_M * WARP == THREADS>;
