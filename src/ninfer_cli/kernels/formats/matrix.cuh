// A weight matrix: segments of rows, each in a format of its own, one after another in memory.
// Within a segment, a *strip* is the tiles of 16 rows from the first column to the last, and strips follow in order.
#pragma once

#include "tile.cuh"

// STRIPS strips, of which a block takes BLOCK_STRIPS. The next two numbers shape the ring of gemm/mma.cu,
// which multiplies them as integers if it is told the bits of their codes.
template <class Format_, int STRIPS_, int BLOCK_STRIPS_ = 1, int STAGE_TILES_ = 0, int DEPTH_ = 0, int CODE_BITS_ = 0>
struct Segment {
  using Format = Format_;
  static constexpr int STRIPS = STRIPS_;
  static constexpr int BLOCK_STRIPS = BLOCK_STRIPS_;
  static constexpr int STAGE_TILES = STAGE_TILES_;
  static constexpr int DEPTH = DEPTH_;
  static constexpr int CODE_BITS = CODE_BITS_;
};

// A block's share of a matrix.
struct MatrixSlice {
  const u8* bytes;  // of its first strip
  int first_strip;  // counted over the whole matrix
  int strips;
};

template <int COLUMNS_, class... Segments>
struct Matrix {
  static constexpr int COLUMNS = COLUMNS_;
  static constexpr int STRIP_TILES = ceil_div(COLUMNS, TILE_COLUMNS);
  static constexpr int ROWS = (Segments::STRIPS + ...) * TILE_ROWS;

  // Calls visit(segment, share), where the type of `segment` is the one that this block falls in.
  template <class Visit>
  __device__ static void with_slice(const u8* bytes, int block, Visit visit) {
    find<Segments...>(bytes, block, 0, visit);
  }

  template <class First, class... Rest, class Visit>
  __device__ static void find(const u8* bytes, int block, int strips_before, Visit visit) {
    constexpr u64 STRIP_BYTES = TileRange<typename First::Format>::bytes(STRIP_TILES);
    constexpr int BLOCKS = ceil_div(First::STRIPS, First::BLOCK_STRIPS);
    if constexpr (sizeof...(Rest) > 0) {
      if (block >= BLOCKS) {
        find<Rest...>(bytes + First::STRIPS * STRIP_BYTES, block - BLOCKS, strips_before + First::STRIPS, visit);
        return;
      }
    }
    const int strip = block * First::BLOCK_STRIPS;
    const bool even = First::STRIPS % First::BLOCK_STRIPS == 0;
    const int strips = even ? First::BLOCK_STRIPS : min(First::BLOCK_STRIPS, First::STRIPS - strip);
    visit(First{}, MatrixSlice{bytes + strip * STRIP_BYTES, strips_before + strip, strips});
  }
};
