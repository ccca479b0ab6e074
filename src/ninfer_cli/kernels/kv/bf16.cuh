// The unquantised KV format: tensor-core operands. attention/kv_cache.cuh describes the members.
#pragma once

#include "patch.cuh"

struct Bf16Kv {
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

  template <int BLOCK_N, class Visit>
  __device__ static void visit_keys(const Tile<BLOCK_N>& tile, int first, Visit visit) {
#pragma unroll
    for (int column = 0; column < HEAD_SIZE; column += MMA_K) {
      u32 keys[4];
      load_a_fragment(keys, tile.rows + first, column);
      visit(column, keys);
    }
  }

  template <int BLOCK_N>
  __device__ static void load_values(ValuePatch& patch, const Tile<BLOCK_N>& tile, int first, int column,
                                     int /* valid */) {
    const int own_column = within_head(column + lane_index() / VECTOR * VECTOR);
#pragma unroll
    for (int i = 0; i < PATCH / VECTOR; ++i) {
      ldmatrix_x4_trans(patch[i], &tile.rows[first + i * VECTOR + lane_index() % VECTOR][own_column]);
    }
  }
};
