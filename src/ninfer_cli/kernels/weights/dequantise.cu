// Dequantises strips of a matrix to row-major operands, for cuBLAS or attention/expand_latent.cu.
//
// Parameters: Weights, WARP_TILES.
// Grid: (tiles of a strip / (warps * WARP_TILES), strips). Rows of the output are padded to whole tiles.

constexpr int WARPS = THREADS / WARP;
constexpr int STRIDE = Weights::STRIP_TILES * TILE_COLUMNS;

extern "C" __global__ void __launch_bounds__(THREADS)
    weights_dequantise(const u8* weights, int first_strip, operand* output) {
  pdl_launch_dependents();
  const int lane = lane_index();
  const int first_tile = blockIdx.x * WARPS * WARP_TILES + warp_index();
  operand* runs = output + (u64(blockIdx.y) * TILE_ROWS + lane / ROW_LANES) * STRIDE + lane % ROW_LANES * VECTOR;

  Tile tiles[WARP_TILES];
  Weights::with_slice(weights, first_strip + blockIdx.y, [&](auto segment, MatrixSlice slice) {
    using Format = typename decltype(segment)::Format;
#pragma unroll
    for (int i = 0; i < WARP_TILES; ++i) {
      const int tile = min(first_tile + i * WARPS, Weights::STRIP_TILES - 1);
      tiles[i] = TileRange<Format>::decode(slice.bytes, tile, lane);
    }
  });
  pdl_wait();

#pragma unroll
  for (int i = 0; i < WARP_TILES; ++i) {
    const int tile = first_tile + i * WARPS;
    if (tile < Weights::STRIP_TILES) {
#pragma unroll
      for (int side = 0; side < SIDES; ++side) {
#pragma unroll
        for (int half = 0; half < HALVES; ++half) {
          operand* run = runs + side * SIDE_ROWS * STRIDE + tile * TILE_COLUMNS + half * HALF_COLUMNS;
          store_as(run, tiles[i].weights(half, side).operands());
        }
      }
    }
  }
}
