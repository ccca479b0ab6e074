// Signed codes of 4, 5, 6 or 8 bits, with an fp16 scale for each group of columns.
//
// A lane's 32 codes fill BITS words. A tile holds the first four words of every lane, then the other words of every
// lane, then for each g the scales of rows g and g + 8, group after group.
//
// The codes of a pair lie 16 bits apart, so one mask picks both. Each 16 bits hold FIELDS whole codes. The SPARE bits
// above them, taken word after word, hold the remaining codes.
//
// Codes are kept with their sign bit flipped, which offsets them so that none is negative. They need no conversion: the
// low byte of an operand counts multiples of its smallest subnormal, so a code anywhere in that byte is already a valid
// operand, and one FMA scales it and removes the offset.
#pragma once

#include "tile.cuh"

template <int BITS>
struct Grouped {
  static constexpr int GROUPS = BITS == 8 ? 2 : 1;
  static constexpr int SCALES_AT = WARP * BITS * sizeof(u32);
  static constexpr int BYTES = SCALES_AT + TILE_ROWS * GROUPS * sizeof(u16);
  static constexpr int HEADER_BYTES = 0;

  static constexpr int FIELDS = 16 / BITS;
  static constexpr int SPARE = 16 - FIELDS * BITS;
  static constexpr int WHOLE_PAIRS = BITS * FIELDS;
  static constexpr int PIECE = BITS % 2 == 0 ? 2 : 1;  // spare bits that move together

  static constexpr u32 BOTH = 0x00010001u;
  static constexpr u32 SIGN = (1u << (BITS - 1)) * BOTH;
  static constexpr u32 NEGATIVE = 0x8000u * BOTH;
  static constexpr int MANTISSA_BITS = OPERANDS_ARE_BF16 ? 7 : 10;
  static constexpr int BIAS = OPERANDS_ARE_BF16 ? 127 : 15;
  static constexpr int MIN_EXPONENT = 1 - BIAS - MANTISSA_BITS;

  __device__ static constexpr u32 power_of_two(int exponent) {
    return ((exponent + BIAS) << MANTISSA_BITS) * BOTH;
  }

  __device__ static constexpr u32 mask(int bits) {
    return ((1u << bits) - 1) * BOTH;
  }

  __device__ static int rest_at(int lane) {
    return WARP * VECTOR_BYTES + lane * (BITS - 4) * sizeof(u32);
  }

  __device__ static int scales_at(int lane) {
    return SCALES_AT + lane / ROW_LANES * GROUPS * sizeof(u32);
  }

  // Calls move(word, its bit, the code's bit, width) for each piece of a pair.
  template <class Move>
  __device__ static void for_pieces(int pair, Move move) {
    if (pair < WHOLE_PAIRS) {
      move(pair / FIELDS, pair % FIELDS * BITS, 0, BITS);
    } else if constexpr (SPARE > 0) {
#pragma unroll
      for (int bit = 0; bit < BITS; bit += PIECE) {
        const int spare = (pair - WHOLE_PAIRS) * BITS + bit;
        move(spare / SPARE, FIELDS * BITS + spare % SPARE, bit, PIECE);
      }
    }
  }

  __device__ static u32 decode_pair(const u32 (&words)[BITS], int pair) {
    const int in_byte = pair < WHOLE_PAIRS ? pair % FIELDS * BITS % 8 : 0;
    const int lowest = in_byte + BITS <= 8 ? in_byte : 0;  // a code left in place lets two share a shift
    u32 codes = 0;
    for_pieces(pair, [&](int word, int from, int to, int width) {
      codes = and_or(words[word] >> (from - to - lowest), mask(width) << (to + lowest), codes);
    });
    const u32 offset = NEGATIVE | power_of_two(BITS - 1 - GAIN_BITS);
    return fma_x2(codes, power_of_two(-MIN_EXPONENT - lowest - GAIN_BITS), offset);
  }

  __device__ static Tile decode(const u8*, const u8* bytes, int lane) {
    const uint4 first = load_as<uint4>(bytes + lane * VECTOR_BYTES);
    u32 words[BITS] = {first.x, first.y, first.z, first.w};
    if constexpr (BITS == 5) {
      words[4] = load_as<u32>(bytes + rest_at(lane));
    } else if constexpr (BITS == 6) {
      const uint2 rest = load_as<uint2>(bytes + rest_at(lane));
      words[4] = rest.x;
      words[5] = rest.y;
    } else if constexpr (BITS == 8) {
      const uint4 rest = load_as<uint4>(bytes + rest_at(lane));
      words[4] = rest.x;
      words[5] = rest.y;
      words[6] = rest.z;
      words[7] = rest.w;
    }
    Tile tile;
#pragma unroll
    for (int pair = 0; pair < LANE_PAIRS; ++pair) {
      tile.pairs[pair] = decode_pair(words, pair);
    }
#pragma unroll
    for (int half = 0; half < HALVES; ++half) {
      const u32 scales = load_as<u32>(bytes + scales_at(lane) + half % GROUPS * sizeof(u32));
      tile.scales[half][0] = half_to_float(static_cast<u16>(scales));
      tile.scales[half][1] = half_to_float(static_cast<u16>(scales >> 16));
    }
    return tile;
  }

  // The artifact's layout is row_split_k128_v1: the low four bits of each code (or all eight), the bits above them,
  // and the scales, each a plane of rows padded to 128 columns.
  template <int COLUMNS>
  __device__ static StoredRun read(const Planes& planes, int row, int column) {
    constexpr int BASE_BITS = BITS == 8 ? 8 : 4;
    constexpr int HIGH_BITS = BITS - BASE_BITS;
    const u64 run_index = (u64(row) * (ceil_div(COLUMNS, 128) * 128) + column) / VECTOR;
    u64 base = 0;
    u32 high = 0;
    if constexpr (BASE_BITS == 8) {
      base = load_as<u64>(planes.base + run_index * BASE_BITS);
    } else {
      base = load_as<u32>(planes.base + run_index * BASE_BITS);
    }
#pragma unroll
    for (int i = 0; i < HIGH_BITS; ++i) {
      high |= planes.high[run_index * HIGH_BITS + i] << (8 * i);
    }
    StoredRun run = {{}, load_as<u16>(planes.scales + run_index / (TILE_COLUMNS / GROUPS / VECTOR) * sizeof(u16))};
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      const u32 low_bits = (base >> (i * BASE_BITS)) % (1u << BASE_BITS);
      const u32 high_bits = (high >> (i * HIGH_BITS)) % (1u << HIGH_BITS);
      run.pairs[i / 2] |= (low_bits | high_bits << BASE_BITS) << (i % 2 * 16);
    }
    return run;
  }

  __device__ static void write(u8* bytes, int lane, const StoredRun (&runs)[HALVES][SIDES]) {
    u32 words[BITS] = {};
#pragma unroll
    for (int pair = 0; pair < LANE_PAIRS; ++pair) {
      const u32 codes = runs[pair / VECTOR][pair % SIDES].pairs[pair % VECTOR / SIDES] ^ SIGN;
      for_pieces(pair, [&](int word, int to, int from, int width) {
        words[word] |= (codes >> from & mask(width)) << to;
      });
    }
    store_as(bytes + lane * VECTOR_BYTES, make_uint4(words[0], words[1], words[2], words[3]));
#pragma unroll
    for (int i = 4; i < BITS; ++i) {
      store_as(bytes + rest_at(lane) + (i - 4) * sizeof(u32), words[i]);
    }
    const int group = lane % ROW_LANES;
    if (group < GROUPS) {
      const u32 first = runs[0][0].scale | u32(runs[0][1].scale) << 16;
      const u32 second = runs[1][0].scale | u32(runs[1][1].scale) << 16;
      store_as(bytes + scales_at(lane) + group * sizeof(u32), group == 0 ? first : second);
    }
  }
};
