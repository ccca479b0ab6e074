// Embedding lookup: writes the row of each token, or with `next` of the token after it, to the residual stream.
//
// Parameters: Weights.
// Grid: (tokens). A thread decodes as one of the four lanes that hold the row in a tile.

#include "common/pass.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    residual_embed(const u8* weights, const Token* tokens, int next, const Upcoming* upcoming, float* residual) {
  pdl_launch_dependents();
  pdl_wait();
  const Token& token = tokens[blockIdx.x];
  const int id = resolve(next ? token.next : token.id, upcoming[token.slot]);
  const bool bottom = id % TILE_ROWS >= SIDE_ROWS;
  float* row = residual + u64(blockIdx.x) * Weights::COLUMNS;

  Weights::with_slice(weights, id / TILE_ROWS, [&](auto segment, MatrixSlice slice) {
    using Format = typename decltype(segment)::Format;
    for (int i = threadIdx.x; i < ceil_div(Weights::STRIP_TILES * ROW_LANES, WARP) * WARP; i += THREADS) {
      const int tile = i / ROW_LANES;
      const int lane = id % SIDE_ROWS * ROW_LANES + i % ROW_LANES;
      const Tile decoded = TileRange<Format>::decode(slice.bytes, min(tile, Weights::STRIP_TILES - 1), lane);
#pragma unroll
      for (int half = 0; half < HALVES; ++half) {
        const int column = tile * TILE_COLUMNS + half * HALF_COLUMNS + i % ROW_LANES * VECTOR;
        if (column < Weights::COLUMNS) {
          (bottom ? decoded.weights(half, 1) : decoded.weights(half, 0)).store(row + column);
        }
      }
    }
  });
}
