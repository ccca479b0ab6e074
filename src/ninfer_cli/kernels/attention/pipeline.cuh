// How tiles of the KV cache reach the warps of attention/flash.cu. Needs the parameters KV, WARPS_M, BLOCK_N and STAGES.
//
// Turn 2i is the keys of tile i, and turn 2i + 1 its values. While warps read one turn, STAGES - 1 more are on their
// way, each in its own group of copies. take(turn, valid, request) waits for a turn, calls request(a later turn) once
// that has a free slot, and returns a tile for the codec `Reader`.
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

// The block decodes a tile once for all its warps, which frees the tile's slot at once.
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

// Where all warps read all keys, each would otherwise decode them.
using KvRing = Ring<KV, KV::CODED && WARPS_M * WARP == THREADS>;
