// Reads the blocks of ggml whose codes are entries of a grid. Their sub-scales are odd numbers, stored halved.
#pragma once

#include "ggml.cuh"

namespace formats {

constexpr int GROUP_RUNS = HALF_COLUMNS / VECTOR;

__device__ inline int odd(int halved) {
  return 2 * halved + 1;
}

// In the XXS types a word for each 32 values holds seven signs of each run, and then the sub-scale.
struct SignsAndSubScale {
  u32 word;

  __device__ int signs(int run) const {
    const int seven = (word >> 7 * (run % GROUP_RUNS)) % 128;
    return seven | __popc(seven) % 2 << 7;
  }

  __device__ int sub_scale() const {
    return odd(word >> 28);
  }
};

template <class Grid>
struct BlockIQ2_XXS {
  static constexpr int VALUES = SUPER_BLOCK;
  static constexpr int GROUPS = 2, GROUP_BYTES = 8, SIZE = 66;
  using Layout = Tiles<GridRuns<Grid, 8, 3>, SubScales<HALF_COLUMNS, u16>>;

  __device__ static Run read(const u8* block, int first) {
    const int run = first / VECTOR;
    const u8* group = block + GROUPS + run / GROUP_RUNS * GROUP_BYTES;
    const SignsAndSubScale rest = {read_u32(group + GROUP_RUNS)};
    return {{group[run % GROUP_RUNS], rest.signs(run)}, read_u16(block), rest.sub_scale()};
  }
};

template <class Grid>
struct BlockIQ2_XS {
  static constexpr int VALUES = SUPER_BLOCK;
  static constexpr int CODES = 2, SUB_SCALES = 66, SIZE = 74;
  using Layout = Tiles<GridRuns<Grid, 7, 3>, SubScales<QUARTER_COLUMNS, u16>>;

  __device__ static Run read(const u8* block, int first) {
    const int code = read_u16(block + CODES + first / VECTOR * sizeof(u16));
    return {{code % 512, code / 512}, read_u16(block), odd(read_field<4>(block + SUB_SCALES, first / 16))};
  }
};

template <class Grid>
struct BlockIQ2_S {
  static constexpr int VALUES = SUPER_BLOCK;
  static constexpr int CODES = 2, SIGNS = 34, HIGH_BITS = 66, SUB_SCALES = 74, SIZE = 82;
  using Layout = Tiles<GridRuns<Grid, 8, 3>, SubScales<QUARTER_COLUMNS, u16>>;

  __device__ static Run read(const u8* block, int first) {
    const int run = first / VECTOR;
    const int entry = block[CODES + run] | read_field<2>(block + HIGH_BITS, run) << 8;
    return {{entry, block[SIGNS + run]}, read_u16(block), odd(read_field<4>(block + SUB_SCALES, first / 16))};
  }
};

template <class Grid>
struct BlockIQ3_XXS {
  static constexpr int VALUES = SUPER_BLOCK;
  static constexpr int CODES = 2, WORDS = 66, SIZE = 98;
  using Layout = Tiles<GridRuns<Grid, 8, 2>, SubScales<HALF_COLUMNS, u16>>;

  __device__ static Run read(const u8* block, int first) {
    const int run = first / VECTOR;
    const SignsAndSubScale rest = {read_u32(block + WORDS + run / GROUP_RUNS * sizeof(u32))};
    return {{block[CODES + 2 * run], block[CODES + 2 * run + 1], rest.signs(run)}, read_u16(block), rest.sub_scale()};
  }
};

template <class Grid>
struct BlockIQ3_S {
  static constexpr int VALUES = SUPER_BLOCK;
  static constexpr int CODES = 2, HIGH_BITS = 66, SIGNS = 74, SUB_SCALES = 106, SIZE = 110;
  using Layout = Tiles<GridRuns<Grid, 8, 0>, SubScales<HALF_COLUMNS, u16>>;

  __device__ static Run read(const u8* block, int first) {
    const int run = first / VECTOR;
    const auto entry = [&](int i) { return block[CODES + i] | read_field<1>(block + HIGH_BITS, i) << 8; };
    const int sub_scale = odd(read_field<4>(block + SUB_SCALES, run / GROUP_RUNS));
    return {{entry(2 * run), entry(2 * run + 1), block[SIGNS + run]}, read_u16(block), sub_scale};
  }
};

// A u16 for each 32 values holds three more bits of each entry, three of the sub-scale, and the sign of the delta.
template <class Grid>
struct BlockIQ1_S {
  static constexpr int VALUES = SUPER_BLOCK;
  static constexpr int CODES = 2, WORDS = 34, SIZE = 50;
  using Layout = Tiles<GridRuns<Grid, 1, 3>, SubScales<HALF_COLUMNS, u16>>;

  __device__ static Run read(const u8* block, int first) {
    const int run = first / VECTOR;
    const int word = read_u16(block + WORDS + run / GROUP_RUNS * sizeof(u16));
    const int entry = block[CODES + run] | (word >> 3 * (run % GROUP_RUNS)) % 8 << 8;
    return {{entry, word >> 15}, read_u16(block), odd((word >> 12) % 8)};
  }
};

// A nibble for each run holds three more bits of its entry and the sign of the delta. A u16 for each 64 values holds
// four sub-scales of three bits, and then a quarter of the scale.
template <class Grid>
struct BlockIQ1_M {
  static constexpr int VALUES = SUPER_BLOCK;
  static constexpr int NIBBLES = 32, WORDS = 48, SIZE = 56;
  using Layout = Tiles<GridRuns<Grid, 1, 3>, SubScales<QUARTER_COLUMNS, u16>>;

  __device__ static Run read(const u8* block, int first) {
    const auto word = [&](int i) { return read_u16(block + WORDS + i * sizeof(u16)); };
    const u32 scale = word(0) >> 12 | word(1) >> 12 << 4 | word(2) >> 12 << 8 | word(3) >> 12 << 12;
    const int nibble = read_field<4>(block + NIBBLES, first / VECTOR);
    const int sub_scale = odd((word(first / 64) >> 3 * (first / 16 % 4)) % 8);
    return {{block[first / VECTOR] | nibble % 8 << 8, nibble / 8}, scale, sub_scale};
  }
};

template <class Grid>
using IQ1_S = Ggml<BlockIQ1_S<Grid>>;
template <class Grid>
using IQ1_M = Ggml<BlockIQ1_M<Grid>>;
template <class Grid>
using IQ2_XXS = Ggml<BlockIQ2_XXS<Grid>>;
template <class Grid>
using IQ2_XS = Ggml<BlockIQ2_XS<Grid>>;
template <class Grid>
using IQ2_S = Ggml<BlockIQ2_S<Grid>>;
template <class Grid>
using IQ3_XXS = Ggml<BlockIQ3_XXS<Grid>>;
template <class Grid>
using IQ3_S = Ggml<BlockIQ3_S<Grid>>;

}  // namespace formats
