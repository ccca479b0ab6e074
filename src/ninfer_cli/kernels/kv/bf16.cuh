// The unquantised KV format: tensor-core operands. attention/kv_cache.cuh describes the members.
#pragma once

#include "common/fragments.cuh"
#include "common/pass.cuh"

constexpr int KEYS_PLANE = 0;
constexpr int VALUES_PLANE = 1;

struct Bf16Kv {
  static constexpr bool QUANTISED = false;
  static constexpr bool ROTATES_VALUES = false;

  struct Page {
    operand planes[2][PAGE_TOKENS][HEAD_SIZE];
  };

  template <int BLOCK_N>
  struct Tile {
    PaddedRow<HEAD_SIZE> rows[BLOCK_N];
  };

  __device__ static Vector transform(const Vector& x) {
    return x;
  }

  __device__ static void append(Page& page, int plane, int token, const Vector& x) {
    const int column = lane_index() * VECTOR;
    if (column < HEAD_SIZE) {
      store_as(&page.planes[plane][token][column], x.operands());
    }
  }

  template <int BLOCK_N>
  __device__ static void load_async(Tile<BLOCK_N>& tile, const Page& page, int plane, int first_token, int valid) {
    const operand* first = page.planes[plane][first_token];
    cp_async_rows(tile.rows, valid, [&](int row) { return first + row * HEAD_SIZE; });
  }

  template <int FRAGMENTS, int BLOCK_N>
  __device__ static void mma_qk(float (&scores)[FRAGMENTS][4], const PaddedRow<HEAD_SIZE>* queries,
                                const Tile<BLOCK_N>& tile, int first, int /* valid */) {
#pragma unroll
    for (int column = 0; column < HEAD_SIZE; column += MMA_K) {
      u32 query[4];
      load_a_fragment(query, queries, column);
      mma_nt(scores, query, tile.rows + first, column);
    }
  }

  template <int FRAGMENTS, int BLOCK_N>
  __device__ static void mma_pv(float (&outputs)[FRAGMENTS][4], const u32 (&probs)[4], const Tile<BLOCK_N>& tile,
                                int first, int /* valid */) {
    mma_nn(outputs, probs, tile.rows + first);
  }
};
