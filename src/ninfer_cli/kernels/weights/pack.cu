// Repacks rows from an artifact's layout into the tiles of formats/tile.cuh.
//
// Parameters: Format, STRIP_BYTES and HEADER_BYTES (the host's figures, checked here), COLUMNS, SIDE_RUN.
// Grid: (tiles of a strip / warps, strips); a warp makes one tile.
//
// A strip has eight rows on its top side and eight on its bottom. If SIDE_RUN is 0, each side has planes of its own:
// a gate and an up. Otherwise both have the same planes, whose rows go to the sides in turn, SIDE_RUN at a time: 8 for
// a plain matrix, and more where each expert's gate is followed by its up. Rows and columns past the end become zeros.

constexpr int STRIP_TILES = ceil_div(COLUMNS, TILE_COLUMNS);
static_assert(TileRange<Format>::bytes(STRIP_TILES) == STRIP_BYTES && Format::HEADER_BYTES == HEADER_BYTES);

extern "C" __global__ void __launch_bounds__(THREADS)
    weights_pack(u8* strips, int rows, const u8* top_base, const u8* top_high, const u8* top_scales,
                 const u8* bottom_base, const u8* bottom_high, const u8* bottom_scales) {
  pdl_wait();
  const Planes planes[SIDES] = {{top_base, top_high, top_scales}, {bottom_base, bottom_high, bottom_scales}};
  const int lane = lane_index();
  const int strip = blockIdx.y;
  const int tile = blockIdx.x * (THREADS / WARP) + warp_index();
  if (tile >= STRIP_TILES) {
    return;
  }
  decltype(Format::read<COLUMNS>(planes[0], 0, 0)) runs[HALVES][SIDES] = {};
#pragma unroll
  for (int side = 0; side < SIDES; ++side) {
    int row = strip * SIDE_ROWS + lane / ROW_LANES;
    if constexpr (SIDE_RUN > 0) {
      row += (row / SIDE_RUN + side) * SIDE_RUN;
    }
#pragma unroll
    for (int half = 0; half < HALVES; ++half) {
      const int column = tile * TILE_COLUMNS + half * HALF_COLUMNS + lane % ROW_LANES * VECTOR;
      if (row < rows && column < COLUMNS) {
        runs[half][side] = Format::read<COLUMNS>(planes[side], row, column);
      }
    }
  }
  TileRange<Format>::write(strips + u64(strip) * STRIP_BYTES, tile, lane, runs);
}
