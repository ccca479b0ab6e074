// The kinds of code that start a transcoded tile. Each has BYTES, decode(bytes, lane, pairs) and write(bytes, lane,
// runs), and decodes exactly.
#pragma once

#include "parts.cuh"

namespace formats {

using Pairs = u32[LANE_PAIRS];

// Two's complement, laid out as in grouped.cuh.
template <int BITS>
struct Integers {
  using Layout = Grouped<BITS>;
  static constexpr int BYTES = LaneWords<BITS>::BYTES;

  __device__ static void decode(const u8* bytes, int lane, Pairs& pairs) {
    u32 words[BITS];
    LaneWords<BITS>::load(bytes, lane, words);
#pragma unroll
    for (int pair = 0; pair < LANE_PAIRS; ++pair) {
      pairs[pair] = Layout::decode_pair(words, pair);
    }
  }

  __device__ static void write(u8* bytes, int lane, const Runs& runs) {
    u32 words[BITS] = {};
#pragma unroll
    for (int pair = 0; pair < LANE_PAIRS; ++pair) {
      const u32 codes = pair_codes(runs, pair, BITS) ^ Layout::SIGN;
      Layout::for_pieces(pair, [&](int word, int to, int from, int width) {
        words[word] |= (codes >> from & Layout::mask(width)) << to;
      });
    }
    LaneWords<BITS>::store(bytes, lane, words);
  }
};

// Small floats. Each 16 bits hold the magnitudes of FIELDS codes from the bottom up, and their signs from the top down.
// Shifting a magnitude's fraction to the top of an operand's fraction gives a valid operand, subnormal or not, which is
// the true value times 2^RAW_EXPONENT. With RAW that factor is left in.
template <int EXPONENT_BITS, int FRACTION_BITS, bool RAW = false>
struct Floats {
  static constexpr int MAGNITUDE_BITS = EXPONENT_BITS + FRACTION_BITS;
  static constexpr int BITS = MAGNITUDE_BITS + 1;
  static constexpr int FIELDS = 16 / BITS;
  static constexpr int BYTES = LaneWords<BITS>::BYTES;
  static constexpr u32 MAGNITUDES = ((1u << MAGNITUDE_BITS) - 1) * BOTH;
  static constexpr int RAW_EXPONENT = (1 << (EXPONENT_BITS - 1)) - 1 - BIAS;

  // Returns the magnitudes at bits `at` and 16 + `at` as a pair of unscaled operands.
  __device__ static u32 raw_magnitudes(u32 word, int at) {
    constexpr int TO = MANTISSA_BITS - FRACTION_BITS;
    return (at < TO ? word << (TO - at) : word >> (at - TO)) & MAGNITUDES << TO;
  }

  __device__ static void decode(const u8* bytes, int lane, Pairs& pairs) {
    u32 words[BITS];
    LaneWords<BITS>::load(bytes, lane, words);
#pragma unroll
    for (int pair = 0; pair < LANE_PAIRS; ++pair) {
      const u32 word = words[pair / FIELDS];
      const int field = pair % FIELDS;
      const u32 raw = and_or(word << field, NEGATIVE, raw_magnitudes(word, field * MAGNITUDE_BITS));
      pairs[pair] = RAW ? raw : multiply_pairs(raw, power_of_two(-RAW_EXPONENT - GAIN_BITS));
    }
  }

  __device__ static void write(u8* bytes, int lane, const Runs& runs) {
    u32 words[BITS] = {};
#pragma unroll
    for (int pair = 0; pair < LANE_PAIRS; ++pair) {
      const u32 codes = pair_codes(runs, pair, BITS);
      const int field = pair % FIELDS;
      words[pair / FIELDS] |= (codes & MAGNITUDES) << field * MAGNITUDE_BITS;
      words[pair / FIELDS] |= (codes << (16 - BITS) & NEGATIVE) >> field;
    }
    LaneWords<BITS>::store(bytes, lane, words);
  }

  // For 4-bit codes: reads each run as one word of the artifact's codes, the first lowest.
  __device__ static void read_runs(const u8* bytes, int lane, u32 (&runs)[LANE_RUNS]) {
    u32 words[BITS];
    LaneWords<BITS>::load(bytes, lane, words);
    for_runs([&](int half, int side) {
      u32 run = 0;
#pragma unroll
      for (int i = 0; i < RUN_PAIRS; ++i) {
        const int pair = pair_index(half, side, i);
        const u32 word = words[pair / FIELDS];
        const u32 signs = (word << pair % FIELDS & NEGATIVE) >> (16 - BITS);
        const u32 codes = (word >> pair % FIELDS * MAGNITUDE_BITS & MAGNITUDES) | signs;
        run |= ((codes & 0xffff) | codes >> 16 << BITS) << 2 * BITS * i;
      }
      runs[run_index(half, side)] = run;
    });
  }
};

using E4M3 = Floats<4, 3>;
using E2M1 = Floats<2, 1>;
using RawE2M1 = Floats<2, 1, true>;

// Four bits that choose among the levels of ggml's IQ4 types. A run is one word, and four registers hold the levels'
// magnitudes. All are under 128, so `permute_bytes` gives zero for a code whose top bit is set.
struct Iq4Codes {
  static constexpr int BYTES = LaneWords<LANE_RUNS>::BYTES;

  __device__ static constexpr u32 four(u32 a, u32 b, u32 c, u32 d) {
    return a | b << 8 | c << 16 | d << 24;
  }

  __device__ static void decode(const u8* bytes, int lane, Pairs& pairs) {
    constexpr u32 TOP_BITS = 0x88888888u;
    constexpr u32 BIASES = BYTE_BIAS * 0x01010101u;
    const u32 zero = threadIdx.y;  // the compiler would move a known constant into a register again for every use
    u32 words[LANE_RUNS];
    LaneWords<LANE_RUNS>::load(bytes, lane, words);
    for_runs([&](int half, int side) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const u32 codes = words[run_index(half, side)] >> 16 * i;
        const u32 negative = permute_bytes(four(127, 104, 83, 65) + zero, four(49, 35, 22, 10), codes);
        const u32 positive = permute_bytes(four(1, 13, 25, 38) + zero, four(53, 69, 89, 113), codes ^ TOP_BITS);
        const u32 levels = BIASES + positive - negative;
        pairs[pair_index(half, side, 2 * i)] = from_biased_bytes(spread_bytes(levels, 0, 1));
        pairs[pair_index(half, side, 2 * i + 1)] = from_biased_bytes(spread_bytes(levels, 2, 3));
      }
    });
  }

  __device__ static void write(u8* bytes, int lane, const Runs& runs) {
    u32 words[LANE_RUNS] = {};
    for_runs([&](int half, int side) {
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) {
        words[run_index(half, side)] |= u32(runs[half][side].codes[i]) << 4 * i;
      }
    });
    LaneWords<LANE_RUNS>::store(bytes, lane, words);
  }
};

// Runs that are one or two entries of an IQ grid (a codebook), divided by 2^SHIFT. `Grid` comes from
// gpu/compile/format_sources.py: its entries are WIDTH bytes, and never negative.
//
// A run is its entries' indices and then SIGN_BITS bits. With 8 of those each value has a sign; with 7 the last sign is
// their parity; a single one is the sign of the run's delta (IQ1, whose grid holds 0, 8 and 16 for -1, 0 and 1). A
// lane's runs are one string of bits: whole words, then (after those of all lanes) the remaining bytes.
template <class Grid, int SIGN_BITS, int SHIFT>
struct GridRuns {
  static constexpr int ENTRIES = VECTOR / Grid::WIDTH;
  static constexpr int SIGNS_AT = ENTRIES * Grid::INDEX_BITS;
  static constexpr int RUN_BITS = SIGNS_AT + SIGN_BITS;
  static constexpr int WORDS = LANE_RUNS * RUN_BITS / 32;
  static constexpr int TAIL_BYTES = LANE_RUNS * RUN_BITS % 32 / 8;
  static constexpr int TAILS_AT = LaneWords<WORDS>::BYTES;
  static constexpr int BYTES = TAILS_AT + WARP * TAIL_BYTES;
  static_assert(RUN_BITS % 2 == 0 && TAIL_BYTES <= 2);

  using Bits = u32[WORDS + 2];

  __device__ static u32 field(const Bits& words, int at, int bits) {
    const bool straddles = at % 32 + bits > 32;
    const u32 low = words[at / 32];
    return (straddles ? __funnelshift_r(low, words[at / 32 + 1], at % 32) : low >> at % 32) % (1u << bits);
  }

  __device__ static uint2 look_up(const Bits& words, int at) {
    const u8* first = Grid::entries() + field(words, at, Grid::INDEX_BITS) * Grid::WIDTH;
    if constexpr (ENTRIES == 1) {
      return load_as<uint2>(first);
    } else {
      const u8* second = Grid::entries() + field(words, at + Grid::INDEX_BITS, Grid::INDEX_BITS) * Grid::WIDTH;
      return make_uint2(load_as<u32>(first), load_as<u32>(second));
    }
  }

  __device__ static u32 finish_pair(u32 bytes, u32 signs, int i) {
    if constexpr (SIGN_BITS == 1) {
      constexpr int UNIT_EXPONENT = -GAIN_BITS - SHIFT;
      constexpr u32 SEVEN = power_of_two(UNIT_EXPONENT + 2) | (3u << (MANTISSA_BITS - 2)) * BOTH;
      constexpr u32 NINE = power_of_two(UNIT_EXPONENT + 3) | (1u << (MANTISSA_BITS - 3)) * BOTH;
      return from_bytes<SHIFT>(bytes, NEGATIVE | (signs ? NINE : SEVEN));
    } else {
      constexpr u32 TO_BITS_15_AND_31 = 1u << 15 | 1u << 30;  // from bits 0 and 1
      return from_bytes<SHIFT>(and_or(signs * (TO_BITS_15_AND_31 >> 2 * i), NEGATIVE, bytes));
    }
  }

  __device__ static void decode(const u8* bytes, int lane, Pairs& pairs) {
    Bits words = {};
    LaneWords<WORDS>::load(bytes, lane, words);
    if constexpr (TAIL_BYTES > 0) {
      const u8* tail = bytes + TAILS_AT + lane * TAIL_BYTES;
      words[WORDS] = TAIL_BYTES == 1 ? *tail : load_as<u16>(tail);
    }
    for_runs([&](int half, int side) {
      const int at = run_index(half, side) * RUN_BITS;
      const uint2 values = look_up(words, at);
      u32 signs = field(words, at + SIGNS_AT, SIGN_BITS);
      if constexpr (SIGN_BITS == 7) {
        signs |= (__popc(signs) & 1) << 7;
      }
#pragma unroll
      for (int i = 0; i < RUN_PAIRS; ++i) {
        const u32 two = spread_bytes(i < 2 ? values.x : values.y, i % 2 * 2, i % 2 * 2 + 1);
        pairs[pair_index(half, side, i)] = finish_pair(two, signs, i);
      }
    });
  }

  __device__ static void write(u8* bytes, int lane, const Runs& runs) {
    Bits words = {};
    for_runs([&](int half, int side) {
      const int at = run_index(half, side) * RUN_BITS;
      u64 bits = 0;
#pragma unroll
      for (int i = 0; i <= ENTRIES; ++i) {
        bits |= u64(runs[half][side].codes[i]) << (at % 32 + i * Grid::INDEX_BITS);
      }
      words[at / 32] |= static_cast<u32>(bits);
      words[at / 32 + 1] |= static_cast<u32>(bits >> 32);
    });
    LaneWords<WORDS>::store(bytes, lane, words);
#pragma unroll
    for (int i = 0; i < TAIL_BYTES; ++i) {
      bytes[TAILS_AT + lane * TAIL_BYTES + i] = words[WORDS] >> 8 * i;
    }
  }
};

}  // namespace formats
