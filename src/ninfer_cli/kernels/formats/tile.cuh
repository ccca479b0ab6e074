// The unit that every weight format is stored in: 16 rows by 64 columns, in the order that tensor cores take them.
//
// Lane 4g + c holds rows g and g + 8 (the tile's two *sides*), and in each half the *run* of eight columns from 8c.
// An mma does not care which column is which k so long as both operands agree, so a lane multiplies its eight
// columns by eight neighbouring activations, one 16-byte load, in two mma.
//
// A format is a struct with
//   BYTES                      the size of a tile
//   GROUPS                     how many scales a row of a tile has: 1, or 2 for one a half
//   decode(bytes, lane)        this lane's part of a tile
//   read<COLUMNS>(...)         eight values and their scale from the planes of an artifact
//   write(bytes, lane, runs)   the inverse of decode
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
