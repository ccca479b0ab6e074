// Activations as gemm/wgmma.cu reads them: for each 64 columns, a `SwizzledTile` with a row for every token.
//
// wgmma takes its k in order, so here the columns are put in the order that a tile has them: of each half, the first
// pairs of its four runs, then the second pairs, and so on.
#pragma once

#include "common/swizzled_tile.cuh"

struct SwizzledInputs {
  bf16* values;  // null tells a producer not to write them
  int tokens;

  __device__ bf16* row(int tile, int token) const {
    return values + (u64(tile) * tokens + token) * SWIZZLE_COLUMNS;
  }

  __device__ void store(int token, int column, const Vector& run) const {
    const int index = column % TILE_COLUMNS / VECTOR;
    bf16* own = row(column / TILE_COLUMNS, token) + index % ROW_LANES * 2;
#pragma unroll
    for (int pair = 0; pair < VECTOR / 2; ++pair) {
      const int position = swizzled(token, index / ROW_LANES * ROW_LANES + pair);
      store_as(own + position * VECTOR, pack_bf16x2(run.at[2 * pair], run.at[2 * pair + 1]));
    }
  }
};
