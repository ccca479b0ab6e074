// Helpers shared by the two parts of a transcoded tile: its codes and its scaling.
#pragma once

#include "grouped.cuh"

namespace formats {

constexpr int LANE_RUNS = HALVES * SIDES;
constexpr int RUN_PAIRS = VECTOR / 2;
constexpr u32 BOTH = Grouped<8>::BOTH;
constexpr u32 NEGATIVE = Grouped<8>::NEGATIVE;
constexpr int MANTISSA_BITS = Grouped<8>::MANTISSA_BITS;
constexpr int BIAS = Grouped<8>::BIAS;

// Eight neighbouring weights being repacked. Each is scale * sub_scale * code - min_scale * sub_min, without the terms
// that its format lacks (`scale` and `min_scale` are ggml's d and dmin). All zeros stands for zero weights.
struct Run {
  int codes[VECTOR];  // in a grid format: one or two entries of the grid, then the signs
  u32 scale;          // as bits: fp16, unless the scaling says otherwise
  int sub_scale;
  u16 min_scale;
  int sub_min;
};

using Runs = Run[HALVES][SIDES];

__device__ constexpr int run_index(int half, int side) {
  return half * SIDES + side;
}

// The codes of one of a lane's pairs, 16 bits apart.
__device__ inline u32 pair_codes(const Runs& runs, int pair, int bits) {
  const int* codes = runs[pair / VECTOR][pair % SIDES].codes + pair % VECTOR / SIDES * 2;
  const u32 mask = (1u << bits) - 1;
  return (codes[0] & mask) | (codes[1] & mask) << 16;
}

__device__ constexpr u32 power_of_two(int exponent) {
  return Grouped<8>::power_of_two(exponent);
}

__device__ inline u32 multiply_pairs(u32 a, u32 b) {
  return fma_x2(a, b, NEGATIVE);  // adding -0 changes nothing
}

// The operands (byte + offset) / GAIN / 2^SHIFT of two bytes that lie 16 bits apart; see grouped.cuh.
template <int SHIFT = 0>
__device__ inline u32 from_bytes(u32 bytes, u32 scaled_offset = NEGATIVE) {
  return fma_x2(bytes, power_of_two(-Grouped<8>::MIN_EXPONENT - GAIN_BITS - SHIFT), scaled_offset);
}

constexpr int BYTE_BIAS = 128;

// Like `from_bytes`, for bytes that have had BYTE_BIAS added.
__device__ inline u32 from_biased_bytes(u32 bytes) {
  return from_bytes(bytes, NEGATIVE | power_of_two(7 - GAIN_BITS));
}

// Two bytes of a word, 16 bits apart.
__device__ inline u32 spread_bytes(u32 word, int low, int high) {
  constexpr u32 ZEROS_BETWEEN = 0x4040;
  return __byte_perm(word, 0, ZEROS_BETWEEN | high << 8 | low);
}

__device__ inline float fp16_of(u32 pair, int which) {
  return half_to_float(static_cast<u16>(pair >> 16 * which));
}

// The operands of a run become operand * factor + offset.
__device__ inline void adjust(Tile& tile, int half, int side, u32 factor, u32 offset = NEGATIVE) {
#pragma unroll
  for (int i = 0; i < RUN_PAIRS; ++i) {
    u32& pair = tile.pairs[pair_index(half, side, i)];
    pair = fma_x2(pair, factor, offset);
  }
}

// Calls visit(half, side) for each of a lane's runs.
template <class Visit>
__device__ inline void for_runs(Visit visit) {
#pragma unroll
  for (int run = 0; run < LANE_RUNS; ++run) {
    visit(run / SIDES, run % SIDES);
  }
}

// COUNT words for each lane, in planes of four, two or one, so that every load is as wide as it can be.
template <int COUNT>
struct LaneWords {
  static constexpr int BYTES = WARP * COUNT * sizeof(u32);
  static constexpr int FIRST = COUNT >= 4 ? 4 : COUNT >= 2 ? 2 : 1;
  static constexpr int FIRST_BYTES = FIRST * sizeof(u32);

  __device__ static void load(const u8* bytes, int lane, u32* words) {
    const u8* own = bytes + lane * FIRST_BYTES;
    if constexpr (FIRST == 4) {
      const uint4 four = load_as<uint4>(own);
      words[0] = four.x;
      words[1] = four.y;
      words[2] = four.z;
      words[3] = four.w;
    } else if constexpr (FIRST == 2) {
      const uint2 two = load_as<uint2>(own);
      words[0] = two.x;
      words[1] = two.y;
    } else {
      words[0] = load_as<u32>(own);
    }
    if constexpr (COUNT > FIRST) {
      LaneWords<COUNT - FIRST>::load(bytes + WARP * FIRST_BYTES, lane, words + FIRST);
    }
  }

  __device__ static void store(u8* bytes, int lane, const u32* words) {
#pragma unroll
    for (int i = 0; i < FIRST; ++i) {
      store_as(bytes + lane * FIRST_BYTES + i * sizeof(u32), words[i]);
    }
    if constexpr (COUNT > FIRST) {
      LaneWords<COUNT - FIRST>::store(bytes + WARP * FIRST_BYTES, lane, words + FIRST);
    }
  }
};

// A format without its `read`. Codes decode to operands divided by GAIN, and the scaling completes the tile.
template <class Codes, class Scaling>
struct Tiles {
  static constexpr int BYTES = Codes::BYTES + Scaling::BYTES;
  static constexpr int HEADER_BYTES = Scaling::HEADER_BYTES;
  static constexpr int GROUPS = Scaling::GROUPS;
  static_assert(Codes::BYTES % VECTOR_BYTES == 0 && BYTES % VECTOR_BYTES == 0 && HEADER_BYTES % VECTOR_BYTES == 0);

  __device__ static Tile decode(const u8* header, const u8* bytes, u32 lane) {
    Tile tile;
    Codes::decode(bytes, lane, tile.pairs);
    Scaling::apply(header, bytes + Codes::BYTES, lane, tile);
    return tile;
  }

  __device__ static void write(u8* bytes, int lane, const Runs& runs) {
    Codes::write(bytes, lane, runs);
    Scaling::write(bytes + Codes::BYTES, lane, runs);
  }

  __device__ static void write_header(u8* header, int lane, const Runs& runs) {
    Scaling::write_header(header, lane, runs);
  }
};

// Stored rows are unaligned, so they are read by the byte.
__device__ inline u16 read_u16(const u8* bytes) {
  return bytes[0] | bytes[1] << 8;
}

__device__ inline u32 read_u32(const u8* bytes) {
  return read_u16(bytes) | u32(read_u16(bytes + 2)) << 16;
}

// Field `index` of bytes that fill from their lowest bit.
template <int BITS>
__device__ inline int read_field(const u8* bytes, int index) {
  return (bytes[index * BITS / 8] >> index * BITS % 8) % (1 << BITS);
}

// Field `index` of WIDTH bytes that hold the first WIDTH fields in their lowest bits, the next above those, and so on.
// Once they are full, WIDTH more follow.
template <int BITS, int WIDTH>
__device__ inline int read_layered(const u8* bytes, int index) {
  constexpr int LAYERS = 8 / BITS;
  const int layer = index / WIDTH;
  return (bytes[layer / LAYERS * WIDTH + index % WIDTH] >> layer % LAYERS * BITS) % (1 << BITS);
}

// The run whose codes are code(first), code(first + 1), and so on.
template <class Code>
__device__ inline Run read_run(int first, u32 scale, Code code) {
  Run run = {{}, scale};
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) {
    run.codes[i] = code(first + i);
  }
  return run;
}

// The bf16 of 2^(exponent - 127).
__device__ inline u32 widen_e8m0(u32 exponent) {
  constexpr int BF16_MANTISSA_BITS = 7;
  return exponent == 0 ? 1 << (BF16_MANTISSA_BITS - 1) : exponent << BF16_MANTISSA_BITS;
}

// Codes of -1 to 2 are stored plus one. Negated they fit two signed bits, so the scale is negated too.
template <class Stored>
__device__ inline Run read_negated(int first, u16 scale, Stored stored) {
  constexpr u32 FP16_SIGN = 0x8000;
  return read_run(first, scale ^ FP16_SIGN, [&](int k) { return 1 - stored(k); });
}

}  // namespace formats
