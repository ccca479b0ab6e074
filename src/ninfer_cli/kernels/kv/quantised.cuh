// A quantised KV format: one kind of plane for keys, and one for values. attention/kv_cache.cuh describes the members.
// Queries and keys go through the Hadamard transform, and so do values if ROTATES, which outputs must undo.
#pragma once

#include "common/hadamard.cuh"
#include "patch.cuh"

template <class Keys, class Values, bool ROTATES = false>
struct QuantisedKv {
  using KeyPlane = Keys;
  using ValuePlane = Values;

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

  template <int BLOCK_N, class Visit>
  __device__ static void visit_keys(const Tile<BLOCK_N>& tile, int first, Visit visit) {
    Keys::visit_keys(tile.keys, first, visit);
  }

  template <int BLOCK_N>
  __device__ static void load_values(ValuePatch& patch, const Tile<BLOCK_N>& tile, int first, int column, int valid) {
    Values::load_values(patch, tile.values, first, column, valid);
  }
};
