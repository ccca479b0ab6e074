// The scalings that follow the codes of a transcoded tile. Each has BYTES, GROUPS, apply(bytes, lane, tile) and
// write(bytes, lane, runs). A tile is self-contained, so it repeats a scale that serves more than its 64 columns.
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

  __device__ static void apply(const u8* bytes, u32 lane, Tile& tile) {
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

  __device__ static void apply(const u8* bytes, u32 lane, Tile& tile) {
    const uint2 scales = Records<uint2>::load(bytes, lane);
    for_runs([&](int half, int side) { tile.scales[half][side] = __uint_as_float(side == 0 ? scales.x : scales.y); });
  }

  __device__ static void write(u8* bytes, int lane, const Runs& runs) {
    Records<uint2>::store(bytes, lane, make_uint2(runs[0][0].scale, runs[0][1].scale));
  }
};

// A row's fp16 scale, then an integer sub-scale for every COLUMNS columns. A u32 Word holds signed bytes; a u16 holds
// odd numbers up to 31, halved.
template <int COLUMNS, class Word>
struct SubScales {
  using Words = Records<Word, COLUMNS>;
  static constexpr int BITS = 8 * sizeof(Word) / LANE_RUNS;
  static constexpr int GROUPS = COLUMNS == HALF_COLUMNS ? HALVES : 1;
  static constexpr int BYTES = Scales<1>::BYTES + Words::BYTES;

  __device__ static void apply(const u8* bytes, u32 lane, Tile& tile) {
    Scales<1>::apply(bytes, lane, tile);
    const u32 word = Words::load(bytes + Scales<1>::BYTES, lane);
    for_runs([&](int half, int side) {
      const int run = run_index(half, side);
      const int stored = (word >> run * BITS) % (1u << BITS);
      if constexpr (COLUMNS == HALF_COLUMNS) {
        tile.scales[half][side] *= BITS == 8 ? stored - BYTE_BIAS : 2 * stored + 1;
      } else {
        const u32 sub_scale =
            BITS == 8 ? from_biased_bytes(spread_bytes(word, run, run)) : from_bytes((2 * stored + 1) * BOTH);
        adjust(tile, half, side, sub_scale);
        tile.scales[half][side] *= GAIN;
      }
    });
  }

  __device__ static void write(u8* bytes, int lane, const Runs& runs) {
    Scales<1>::write(bytes, lane, runs);
    const u32 word =
        gather<BITS>(runs, [](const Run& run) { return BITS == 8 ? run.sub_scale + BYTE_BIAS : run.sub_scale / 2; });
    Words::store(bytes + Scales<1>::BYTES, lane, word);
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

  __device__ static void apply(const u8* bytes, u32 lane, Tile& tile) {
    const uint4 record = Records<uint4>::load(bytes, lane);
    for_runs([&](int half, int side) {
      tile.scales[half][side] = fp16_of(half == 0 ? record.x : record.y, side);
      adjust(tile, half, side, power_of_two(0), repeat(half == 0 ? record.z : record.w, side));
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

// The fp16 scales of both sides, a byte for each run's sub-scale, and for each half the offsets of both sides.
template <int ZERO_POINT>
struct SubScaleOffsets {
  static constexpr int GROUPS = 1;
  static constexpr int BYTES = Records<uint4>::BYTES;

  __device__ static void apply(const u8* bytes, u32 lane, Tile& tile) {
    const uint4 record = Records<uint4>::load(bytes, lane);
    for_runs([&](int half, int side) {
      const u32 sub_scales = from_bytes(spread_bytes(record.y, run_index(half, 0), run_index(half, 1)));
      tile.scales[half][side] = fp16_of(record.x, side) * GAIN;
      adjust(tile, half, side, repeat(sub_scales, side), repeat(half == 0 ? record.z : record.w, side));
    });
  }

  __device__ static void write(u8* bytes, int lane, const Runs& runs) {
    u32 offsets[HALVES] = {};
    for_runs([&](int half, int side) {
      const float offset = Centred<ZERO_POINT>(runs[half][side]).offset(runs[half][side]);
      offsets[half] |= u32(to_operand(offset / (GAIN * GAIN))) << 16 * side;
    });
    const u32 scales = Centred<ZERO_POINT>(runs[0][0]).scale | Centred<ZERO_POINT>(runs[0][1]).scale << 16;
    const u32 sub_scales = gather<8>(runs, [](const Run& run) { return Centred<ZERO_POINT>(run).sub_scale; });
    Records<uint4>::store(bytes, lane, make_uint4(scales, sub_scales, offsets[0], offsets[1]));
  }
};

// Offsets for every 16 columns would take too many bytes, so they are computed during decoding: from the two fp16
// scales of each side, and a byte for each run, which holds its sub-scale and above that its sub-min.
template <int ZERO_POINT>
struct SubScaleMins {
  using Rows = Records<uint2>;
  using Words = Records<u32, QUARTER_COLUMNS>;
  static constexpr int GROUPS = 1;
  static constexpr int BYTES = Rows::BYTES + Words::BYTES;

  __device__ static void apply(const u8* bytes, u32 lane, Tile& tile) {
    constexpr float TINY = 1e-30f;  // keeps the ratio of two zero scales at zero
    const uint2 scales = Rows::load(bytes, lane);
    const u32 word = Words::load(bytes + Rows::BYTES, lane);
    for_runs([&](int half, int side) {
      const float scale = fp16_of(scales.x, side);
      const float ratio = fp16_of(scales.y, side) * fast_reciprocal(scale + TINY);
      const u32 scale_and_min = word >> 8 * run_index(half, side);
      const float sub_scale = scale_and_min % 16;
      const float sub_min = scale_and_min / 16 % 16;
      const u32 pair = pack_operands(sub_scale / GAIN, fmaf(-sub_min, ratio, ZERO_POINT * sub_scale) / (GAIN * GAIN));
      tile.scales[half][side] = scale * GAIN;
      adjust(tile, half, side, repeat(pair, 0), repeat(pair, 1));
    });
  }

  __device__ static void write(u8* bytes, int lane, const Runs& runs) {
    const u32 scales = Centred<ZERO_POINT>(runs[0][0]).scale | Centred<ZERO_POINT>(runs[0][1]).scale << 16;
    Rows::store(bytes, lane, make_uint2(scales, runs[0][0].min_scale | u32(runs[0][1].min_scale) << 16));
    const u32 word =
        gather<8>(runs, [](const Run& run) { return Centred<ZERO_POINT>(run).sub_scale | run.sub_min << 4; });
    Words::store(bytes + Rows::BYTES, lane, word);
  }
};

// For RawE2M1: an unsigned E4M3 sub-scale for every 16 columns, then an fp32 scale for each side, which its rows share.
// A code times its sub-scale is exact as an operand. Raw codes are tiny, so sub-scales are made as large as they fit.
struct Fp8SubScales {
  using Words = Records<u32, QUARTER_COLUMNS>;
  static constexpr int GROUPS = 1;
  static constexpr int BYTES = Words::BYTES + VECTOR_BYTES;
  static constexpr int SUB_SCALE_EXPONENT = BIAS - 8;  // sub-scales are below 2^9
  static constexpr float SHORTFALL = 1 << -(RawE2M1::RAW_EXPONENT + SUB_SCALE_EXPONENT);

  __device__ static void apply(const u8* bytes, u32 lane, Tile& tile) {
    const u32 word = Words::load(bytes, lane);
    const float2 scales = load_as<float2>(bytes + Words::BYTES);
    for_runs([&](int half, int side) {
      const u32 sub_scales = multiply_pairs(E4M3::raw_magnitudes(word, 8 * side), power_of_two(-E4M3::RAW_EXPONENT));
      tile.scales[half][side] = side == 0 ? scales.x : scales.y;
      adjust(tile, half, side, repeat(multiply_pairs(sub_scales, power_of_two(SUB_SCALE_EXPONENT)), half));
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
