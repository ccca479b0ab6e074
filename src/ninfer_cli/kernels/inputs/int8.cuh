// INT8 activations with a scale for each token's 64 columns: the inputs of gemm/mma_int8.cuh.
//
// The layout is [M / tile_m][tiles along K], so a pipeline stage is contiguous. A tile has 64 codes for each of its
// tokens, and then their scales. Lane c finds its eight columns of both halves in the 16 bytes from 16c.
#pragma once

constexpr int MAX_CODE = 127;
// 1.5 * 2^23, whose last bit is worth 1: adding a small integer to this float adds the same to its bits.
constexpr u32 MAGIC_BITS = 0x4b400000u;
constexpr float MAGIC = 3 << 22;

__device__ constexpr int int8_tile_bytes(int tile_m) {
  return tile_m * TILE_COLUMNS + ceil_div(tile_m * sizeof(float), VECTOR_BYTES) * VECTOR_BYTES;
}

// Each of a run's two words holds two of its pairs: their first columns, and then their second ones. These are the
// pairs whose weights lie eight bits apart, so that one mask picks all four.
__device__ constexpr int pair_in_word(int code_bits, int word, int which) {
  return code_bits == 2 ? word + 2 * which : 2 * word + which;
}

struct Int8Inputs {
  u8* bytes;
  int tile_m;
  int tiles;

  // Eight neighbouring lanes hold one tile's columns. A NaN or an infinity reaches the scale, and so every output.
  template <int CODE_BITS>
  __device__ void store(int token, int column, const Vector& values) const {
    constexpr u32 SPARE_BITS = 3;  // cleared in the scale, so that its product with MAGIC is exact
    u32 largest = __float_as_uint(1e-30f);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      largest = max(largest, __float_as_uint(fabsf(values.at[i])));
    }
    largest = warp_reduce<TILE_COLUMNS / VECTOR>(largest, Max{});
    const float exact_scale = __uint_as_float(largest) * (1.0f / MAX_CODE);
    const float scale = __uint_as_float(__float_as_uint(exact_scale) & ~SPARE_BITS);
    const float inverse = fast_reciprocal(scale);
    u32 words[2] = {};
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      const float value = values.at[2 * pair_in_word(CODE_BITS, i / 4, i % 2) + i % 4 / 2];
      words[i / 4] |= __float_as_uint(fmaf(value, inverse, MAGIC)) % 256 << i % 4 * 8;
    }
    if (column < tiles * TILE_COLUMNS) {
      const int run = column % TILE_COLUMNS / VECTOR;
      const int in_block = token % tile_m;
      u8* tile = bytes + (token / tile_m * tiles + column / TILE_COLUMNS) * int8_tile_bytes(tile_m);
      u8* codes = tile + in_block * TILE_COLUMNS + run % ROW_LANES * VECTOR_BYTES + run / ROW_LANES * VECTOR;
      store_as(codes, make_uint2(words[0], words[1]));
      if (run == 0) {
        store_as(tile + tile_m * TILE_COLUMNS + in_block * sizeof(float), scale);
      }
    }
  }
};
