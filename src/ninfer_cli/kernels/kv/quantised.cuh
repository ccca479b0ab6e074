// A quantised KV format: one kind of plane for keys, and one for values. attention/kv_cache.cuh describes the members.
// Queries and keys go through the Hadamard transform, and so do values if ROTATES.
#pragma once

#include "common/hadamard.cuh"
#include "bf16.cuh"

template <class Keys, class Values, bool ROTATES = false>
struct QuantisedKv {
  static constexpr bool QUANTISED = true;
  static constexpr bool ROTATES_VALUES = ROTATES;

  struct Page {
    typename Keys::Stored keys;
    typename Values::Stored values;
  };

  template <int BLOCK_N>
  union Tile {
    typename Keys::template Tile<BLOCK_N> keys;
    typename Values::template Tile<BLOCK_N> values;
  };

  __device__ static Vector transform(const Vector& x) {
    return Keys::arrange(hadamard<HEAD_SIZE>(x));
  }

  __device__ static void append(Page& page, int plane, int token, const Vector& x) {
    if (plane == KEYS_PLANE) {
      Keys::append(page.keys, token, x);
    } else {
      Values::append(page.values, token, ROTATES ? hadamard<HEAD_SIZE>(x) : x);
    }
  }

  template <int BLOCK_N>
  __device__ static void load_async(Tile<BLOCK_N>& tile, const Page& page, int plane, int first_token, int valid) {
    if (plane == KEYS_PLANE) {
      Keys::load_async(tile.keys, page.keys, first_token, valid);
    } else {
      Values::load_async(tile.values, page.values, first_token, valid);
    }
  }

  template <int FRAGMENTS, int BLOCK_N>
  __device__ static void mma_qk(float (&scores)[FRAGMENTS][4], const PaddedRow<HEAD_SIZE>* queries,
                                const Tile<BLOCK_N>& tile, int first, int valid) {
    static_assert(FRAGMENTS == 2, "a warp that reads codes takes 16 keys");
    Keys::mma_qk(scores, queries, tile.keys, first, valid);
  }

  template <int FRAGMENTS, int BLOCK_N>
  __device__ static void mma_pv(float (&outputs)[FRAGMENTS][4], const u32 (&probs)[4], const Tile<BLOCK_N>& tile,
                                int first, int valid) {
    Values::mma_pv(outputs, probs, tile.values, first, valid);
  }

  template <int BLOCK_N>
  __device__ static void dequantise(Bf16Kv::Tile<BLOCK_N>& operands, const Tile<BLOCK_N>& tile, int plane, int valid) {
    if (plane == KEYS_PLANE) {
      Keys::dequantise(operands.rows, tile.keys, valid);
    } else {
      Values::dequantise(operands.rows, tile.values, valid);
    }
  }
};
