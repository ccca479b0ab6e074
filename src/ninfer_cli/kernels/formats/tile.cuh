// The unit that every weight format is stored in: 16 rows by 64 columns, in the order that tensor cores take them.
//
// Lane 4g + c holds rows g and g + 8 (the tile's two *sides*), and in each half the *run* of eight columns from 8c.
// An mma does not care which column is which k so long as both operands agree, so a lane multiplies its eight
// columns by eight neighbouring activations, one 16-byte load, in two mma.
//
// In ggml's formats with super-blocks, every four tiles of a strip follow a *header* with the scales that they share.
//
// A format is a struct with
//   BYTES, HEADER_BYTES                the size of a tile, and of a header or 0
//   GROUPS                             how many scales a row of a tile has: 1, or 2 for one a half
//   decode(header, bytes, lane)        this lane's part of a tile. The whole warp takes part.
//   read<COLUMNS>(...)                 eight values and their scale from the planes of an artifact
//   write(bytes, lane, runs)           the inverse of decode, with write_header(header, lane, runs)
#pragma once

constexpr int TILE_ROWS = 16;
constexpr int TILE_COLUMNS = 64;
constexpr int SIDES = 2;
constexpr int SIDE_ROWS = TILE_ROWS / SIDES;
constexpr int HALVES = 2;
constexpr int HALF_COLUMNS = TILE_COLUMNS / HALVES;
constexpr int ROW_LANES = HALF_COLUMNS / VECTOR;  // the lanes that share a row
constexpr int LANE_PAIRS = SIDES * HALVES * VECTOR / 2;

// The index among a lane's pairs of columns 2i and 2i + 1 of a run. Each four pairs are one A fragment.
__device__ constexpr int pair_index(int half, int side, int i) {
  return (half * VECTOR / 2 + i) * SIDES + side;
}

// Decoded codes are divided by GAIN, and the accumulators are multiplied by it once, at the end.
constexpr int GAIN_BITS = 9;
constexpr float GAIN = 1 << GAIN_BITS;

// A lane's part of a decoded tile. A weight is its operand times its scale times GAIN.
struct Tile {
  u32 pairs[LANE_PAIRS];
  float scales[HALVES][SIDES];

  // sums += this half of the tile, unscaled, times eight tokens. Lane 4g + c gives the run of token g.
  __device__ void multiply(float (&sums)[4], int half, uint4 run) const {
    const u32* first = pairs + pair_index(half, 0, 0);
    mma(sums, {first[0], first[1], first[2], first[3]}, run.x, run.y);
    mma(sums, {first[4], first[5], first[6], first[7]}, run.z, run.w);
  }

  __device__ Vector weights(int half, int side) const {
    const uint4 run = make_uint4(pairs[pair_index(half, side, 0)], pairs[pair_index(half, side, 1)],
                                 pairs[pair_index(half, side, 2)], pairs[pair_index(half, side, 3)]);
    return Vector::from_operands(run) * (scales[half][side] * GAIN);
  }
};

constexpr int HEADER_TILES = 4;

// Addresses the tiles of a strip, or a copy of some of them that starts with the first one's header.
template <class Format>
struct TileRange {
  // The fewest tiles that can be copied in one piece from anywhere in a strip.
  static constexpr int UNIT = Format::HEADER_BYTES > 0 ? HEADER_TILES : 1;

  __device__ static constexpr int bytes(int tiles) {
    return ceil_div(tiles, HEADER_TILES) * Format::HEADER_BYTES + tiles * Format::BYTES;
  }

  __device__ static constexpr int header_at(u32 tile) {
    return tile / HEADER_TILES * bytes(HEADER_TILES);
  }

  __device__ static constexpr int tile_at(u32 tile) {
    return (tile / HEADER_TILES + 1) * Format::HEADER_BYTES + tile * Format::BYTES;
  }

  __device__ static Tile decode(const u8* range, u32 tile, u32 lane) {
    return Format::decode(range + header_at(tile), range + tile_at(tile), lane);
  }

  template <class Runs>
  __device__ static void write(u8* range, int tile, int lane, const Runs& runs) {
    Format::write(range + tile_at(tile), lane, runs);
    if constexpr (Format::HEADER_BYTES > 0) {
      if (tile % HEADER_TILES == 0) {
        Format::write_header(range + header_at(tile), lane, runs);
      }
    }
  }
};

// Eight neighbouring weights being repacked from an artifact into a tile. All zeros stands for zero weights.
struct StoredRun {
  u32 pairs[VECTOR / 2];  // the stored bits of a value in each 16
  u16 scale;
};

// Rows of a tensor as an artifact stores them.
struct Planes {
  const u8* base;
  const u8* high;
  const u8* scales;
};
