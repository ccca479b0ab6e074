// The scalings that follow the codes of a transcoded tile. Each has BYTES, HEADER_BYTES, GROUPS,
// apply(header, bytes, lane, tile), write(bytes, lane, runs) and, with a header, write_header(header, lane, runs).
//
// Scales stay exact. What varies within 32 columns, and any offset, goes into the operands, which rounds them once.
#pragma once

#include "codes.cuh"

namespace formats {

// One Value for every COLUMNS columns of a half. It covers rows g and g + 8 and both halves, so one, two or four lanes
// share it.
template <class Value, int COLUMNS = HALF_COLUMNS>
struct Records {
  static constexpr int LANES = COLUMNS / VECTOR;
  static constexpr int BYTES = WARP / LANES * sizeof(Value);

  __device__ static Value load(const u8* bytes, u32 lane) {
    return load_as<Value>(bytes + lane / LANES * sizeof(Value));
  }

  __device__ static void store(u8* bytes, int lane, Value value) {
    if (lane % LANES == 0) {
      store_as(bytes + lane / LANES * sizeof(Value), value);
    }
  }
};

constexpr int QUARTER_COLUMNS = HALF_COLUMNS / 2;

// The low BITS bits of field(run) for each of a lane's runs, in order.
template <int BITS, class Field>
__device__ inline u32 gather(const Runs& runs, Field field) {
  u32 word = 0;
  for_runs([&](int half, int side) {
    word |= u32(field(runs[half][side])) % (1u << BITS) << run_index(half, side) * BITS;
  });
  return word;
}

__device__ inline u32 scale_pair(const Run (&sides)[SIDES]) {
  return sides[0].scale | sides[1].scale << 16;
}

// A 16-bit scale for a row, or for each half of it.
template <int GROUPS_, bool BF16 = false>
struct Scales {
  static constexpr int GROUPS = GROUPS_;
  static constexpr int BYTES = GROUPS * Records<u32>::BYTES;
  static constexpr int HEADER_BYTES = 0;

  __device__ static void apply(const u8*, const u8* bytes, u32 lane, Tile& tile) {
    uint2 pairs;
    if constexpr (GROUPS == 1) {
      pairs.x = pairs.y = Records<u32>::load(bytes, lane);
    } else {
      pairs = Records<uint2>::load(bytes, lane);
    }
    for_runs([&](int half, int side) {
      const u32 pair = half == 0 ? pairs.x : pairs.y;
      tile.scales[half][side] = !BF16 ? fp16_of(pair, side) : side == 0 ? low_of(pair) : high_of(pair);
    });
  }

  __device__ static void write(u8* bytes, int lane, const Runs& runs) {
    if constexpr (GROUPS == 1) {
      Records<u32>::store(bytes, lane, scale_pair(runs[0]));
    } else {
      Records<uint2>::store(bytes, lane, make_uint2(scale_pair(runs[0]), scale_pair(runs[1])));
    }
  }
};

// An fp32 scale for a row.
struct WideScales {
  static constexpr int GROUPS = 1;
  static constexpr int BYTES = Records<uint2>::BYTES;
  static constexpr int HEADER_BYTES = 0;

  __device__ static void apply(const u8*, const u8* bytes, u32 lane, Tile& tile) {
    const uint2 scales = Records<uint2>::load(bytes, lane);
    for_runs([&](int half, int side) { tile.scales[half][side] = __uint_as_float(side == 0 ? scales.x : scales.y); });
  }

  __device__ static void write(u8* bytes, int lane, const Runs& runs) {
    Records<uint2>::store(bytes, lane, make_uint2(runs[0][0].scale, runs[0][1].scale));
  }
};

// An integer sub-scale for every COLUMNS columns, and in the header a row's fp16 scale. A u32 Word holds signed bytes;
// a u16 holds odd numbers up to 31, halved.
template <int COLUMNS, class Word>
struct SubScales {
  using Words = Records<Word, COLUMNS>;
  static constexpr int BITS = 8 * sizeof(Word) / LANE_RUNS;
  static constexpr int GROUPS = COLUMNS == HALF_COLUMNS ? HALVES : 1;
  static constexpr int BYTES = Words::BYTES;
  static constexpr int HEADER_BYTES = Scales<1>::BYTES;

  // Returns scale * sub-scale, exactly. The stored bits go into a float's fraction, which saves a conversion.
  __device__ static float times_sub_scale(float scale, u32 word, int run) {
    if constexpr (BITS == 8) {
      constexpr float BASE = 1 << 15;  // its second byte counts ones
      const u32 biased = __byte_perm(word, __float_as_uint(BASE), 0x7404 | run << 4);
      return fmaf(__uint_as_float(biased), scale, -(BASE + BYTE_BIAS) * scale);
    } else {
      const float base = 1 << (24 - run * BITS);  // this run's field counts twos
      return scale * (__uint_as_float(and_or(word, 15 << run * BITS, __float_as_uint(base))) - (base - 1));
    }
  }

  __device__ static void apply(const u8* header, const u8* bytes, u32 lane, Tile& tile) {
    Scales<1>::apply(nullptr, header, lane, tile);
    const u32 word = Words::load(bytes, lane);
    for_runs([&](int half, int side) {
      const int run = run_index(half, side);
      if constexpr (COLUMNS == HALF_COLUMNS) {
        tile.scales[half][side] = times_sub_scale(tile.scales[half][side], word, run);
      } else {
        const int odd = 2 * ((word >> run * BITS) % (1u << BITS)) + 1;
        const u32 sub_scales = from_biased_bytes(spread_bytes(word, run_index(half, 0), run_index(half, 1)));
        adjust(tile, half, side, BITS == 8 ? repeat_half(sub_scales, side) : from_bytes(odd * BOTH));
        tile.scales[half][side] *= GAIN;
      }
    });
  }

  __device__ static void write(u8* bytes, int lane, const Runs& runs) {
    const u32 word =
        gather<BITS>(runs, [](const Run& run) { return BITS == 8 ? run.sub_scale + BYTE_BIAS : run.sub_scale / 2; });
    Words::store(bytes, lane, word);
  }

  __device__ static void write_header(u8* header, int lane, const Runs& runs) {
    Scales<1>::write(header, lane, runs);
  }
};

// Unsigned codes with a minimum are stored less their ZERO_POINT, and the weight of that middle code, which is usually
// near zero, is added to them as an operand. This converts a run to that form.
template <int ZERO_POINT>
struct Centred {
  u32 scale;
  int sub_scale;
  float unit;

  // A scale of zero could carry no offset, so the minimum's takes its place.
  __device__ explicit Centred(const Run& run) {
    const bool zero_scale = fp16_of(run.scale, 0) == 0.0f;
    scale = zero_scale ? run.min_scale : run.scale;
    sub_scale = zero_scale ? 0 : run.sub_scale;
    unit = fp16_of(scale, 0);
  }

  // Returns the offset in units of the scale.
  __device__ float offset(const Run& run) const {
    return unit == 0.0f ? 0.0f : ZERO_POINT * sub_scale - fp16_of(run.min_scale, 0) * run.sub_min / unit;
  }
};

// For each half, the fp16 scales and the offsets of both sides. Where the scale was zero the codes must be too.
template <int ZERO_POINT>
struct Offsets {
  static constexpr int GROUPS = HALVES;
  static constexpr int BYTES = Records<uint4>::BYTES;
  static constexpr int HEADER_BYTES = 0;

  __device__ static void apply(const u8*, const u8* bytes, u32 lane, Tile& tile) {
    const uint4 record = Records<uint4>::load(bytes, lane);
    for_runs([&](int half, int side) {
      tile.scales[half][side] = fp16_of(half == 0 ? record.x : record.y, side);
      adjust(tile, half, side, power_of_two(0), repeat_half(half == 0 ? record.z : record.w, side));
    });
  }

  __device__ static void write(u8* bytes, int lane, const Runs& runs) {
    u32 scales[HALVES] = {};
    u32 offsets[HALVES] = {};
    for_runs([&](int half, int side) {
      const Centred<ZERO_POINT> centred(runs[half][side]);
      scales[half] |= centred.scale << 16 * side;
      offsets[half] |= u32(to_operand(centred.offset(runs[half][side]) / GAIN)) << 16 * side;
    });
    Records<uint4>::store(bytes, lane, make_uint4(scales[0], scales[1], offsets[0], offsets[1]));
  }
};

// A header with the fp16 scales of both sides, and then the scales of their minimums.
struct ScalesAndMins {
  using Rows = Records<uint2>;
  static constexpr int GROUPS = 1;
  static constexpr int HEADER_BYTES = Rows::BYTES;
  static constexpr float SUB_SCALE_FACTOR = OPERANDS_ARE_BF16 ? 1 : 1 / GAIN;  // leaves fp16 room for large offsets

  __device__ static void write_header(u8* header, int lane, const Runs& runs) {
    constexpr u32 FP16_ONE = 0x3c00;  // for two zero scales, whose ratio must be zero
    uint2 record = {};
#pragma unroll
    for (int side = 0; side < SIDES; ++side) {
      const Centred<0> centred(runs[0][side]);
      record.x |= (centred.unit == 0.0f ? FP16_ONE : centred.scale) << 16 * side;
      record.y |= u32(runs[0][side].min_scale) << 16 * side;
    }
    Rows::store(header, lane, record);
  }

  // Completes one run from the pair of operands that `sub_scale_and_offset` gives.
  __device__ static void adjust_run(Tile& tile, int half, int side, u32 scales, u32 pair) {
    tile.scales[half][side] = fp16_of(scales, side) / SUB_SCALE_FACTOR;
    adjust(tile, half, side, repeat_half(pair, 0), repeat_half(pair, 1));
  }

  // `minimum` is in units of the scale.
  __device__ static u32 sub_scale_and_offset(float sub_scale, int zero_point, float minimum) {
    constexpr float FACTOR = SUB_SCALE_FACTOR / GAIN;
    return pack_operands(sub_scale * SUB_SCALE_FACTOR, fmaf(sub_scale, zero_point * FACTOR, -minimum * FACTOR));
  }
};

// For every 32 columns, six bits of sub-scale and above them six of sub-min. A row's four lanes share the same four
// runs, so each works out one of them for all. The fields are one string of bits, in the order of those lanes.
template <int ZERO_POINT>
struct SixBitSubScales : ScalesAndMins {
  static constexpr int STEPS = 64;
  static constexpr int FIELD_BITS = 12;
  static constexpr int BYTES = WARP * FIELD_BITS / 8;
  static_assert(ROW_LANES == LANE_RUNS);

  __device__ static void apply(const u8* header, const u8* bytes, u32 lane, Tile& tile) {
    const u32 at = lane * FIELD_BITS;
    const auto word_with = [&](u32 bit) { return load_as<u32>(bytes + bit / 32 * sizeof(u32)); };
    const u32 field = __funnelshift_r(word_with(at), word_with(at + FIELD_BITS - 1), at);
    const uint2 scales = Rows::load(header, lane);
    const float scale = lane % SIDES ? fp16_of(scales.x, 1) : fp16_of(scales.x, 0);
    const float ratio = fp16_of(scales.y >> lane % SIDES * 16, 0) * fast_reciprocal(scale);
    const float sub_min = int(field / STEPS % STEPS);
    const u32 own = sub_scale_and_offset(int(field % STEPS), ZERO_POINT, sub_min * ratio);
    for_runs([&](int half, int side) {
      adjust_run(tile, half, side, scales.x, __shfl_sync(ALL_LANES, own, run_index(half, side), ROW_LANES));
    });
  }

  __device__ static void write(u8* bytes, int lane, const Runs& runs) {
    u64 fields = 0;
    for_runs([&](int half, int side) {
      const Run& run = runs[half][side];
      fields |= u64(Centred<ZERO_POINT>(run).sub_scale + run.sub_min * STEPS) << run_index(half, side) * FIELD_BITS;
    });
    constexpr int ROW_PIECES = LANE_RUNS * FIELD_BITS / 16;
    if (const int piece = lane % ROW_LANES; piece < ROW_PIECES) {
      store_as(bytes + (lane / ROW_LANES * ROW_PIECES + piece) * sizeof(u16), static_cast<u16>(fields >> 16 * piece));
    }
  }
};

// For every 16 columns, a byte with four bits of sub-scale and above them four of sub-min.
template <int ZERO_POINT>
struct FourBitSubScales : ScalesAndMins {
  using Words = Records<u32, QUARTER_COLUMNS>;
  static constexpr int BYTES = Words::BYTES;

  __device__ static void apply(const u8* header, const u8* bytes, u32 lane, Tile& tile) {
    const uint2 scales = Rows::load(header, lane);
    const u32 word = Words::load(bytes, lane);
    for_runs([&](int half, int side) {
      const float ratio = fp16_of(scales.y, side) * fast_reciprocal(fp16_of(scales.x, side));
      const u32 field = word >> 8 * run_index(half, side);
      adjust_run(tile, half, side, scales.x, sub_scale_and_offset(field % 16, ZERO_POINT, field / 16 % 16 * ratio));
    });
  }

  __device__ static void write(u8* bytes, int lane, const Runs& runs) {
    const u32 word =
        gather<8>(runs, [](const Run& run) { return Centred<ZERO_POINT>(run).sub_scale | run.sub_min << 4; });
    Words::store(bytes, lane, word);
  }
};

// For RawE2M1: an unsigned E4M3 sub-scale for every 16 columns, then an fp32 scale for each side, which its rows share.
// A code times its sub-scale is exact as an operand. Raw codes are tiny, so sub-scales are made as large as they fit.
struct Fp8SubScales {
  using Words = Records<u32, QUARTER_COLUMNS>;
  static constexpr int GROUPS = 1;
  static constexpr int BYTES = Words::BYTES + VECTOR_BYTES;
  static constexpr int HEADER_BYTES = 0;
  static constexpr int SUB_SCALE_EXPONENT = BIAS - 8;  // sub-scales are below 2^9
  static constexpr float SHORTFALL = 1 << -(RawE2M1::RAW_EXPONENT + SUB_SCALE_EXPONENT);

  __device__ static void apply(const u8*, const u8* bytes, u32 lane, Tile& tile) {
    const u32 word = Words::load(bytes, lane);
    const float2 scales = load_as<float2>(bytes + Words::BYTES);
    for_runs([&](int half, int side) {
      const u32 sub_scales = multiply_pairs(E4M3::raw_magnitudes(word, 8 * side), power_of_two(-E4M3::RAW_EXPONENT));
      tile.scales[half][side] = side == 0 ? scales.x : scales.y;
      adjust(tile, half, side, repeat_half(multiply_pairs(sub_scales, power_of_two(SUB_SCALE_EXPONENT)), half));
    });
  }

  __device__ static void write(u8* bytes, int lane, const Runs& runs) {
    Words::store(bytes, lane, gather<8>(runs, [](const Run& run) { return run.sub_scale; }));
    if (lane == 0) {
      const float top = __uint_as_float(runs[0][0].scale) * (SHORTFALL / GAIN);
      const float bottom = __uint_as_float(runs[0][1].scale) * (SHORTFALL / GAIN);
      store_as(bytes + Words::BYTES, make_float4(top, bottom, 0.0f, 0.0f));
    }
  }
};

}  // namespace formats
