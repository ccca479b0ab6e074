// A warp's product of one token with a strip that it reads straight from global memory.
#pragma once

constexpr int LINE_BYTES = 128;
constexpr int UNROLLED_TILES = 4;

// `threads` threads, of which this is number `thread`, ask for the whole strip at once.
template <class Weights>
__device__ inline void prefetch_strip(const u8* matrix, int strip, int thread, int threads) {
  Weights::with_share(matrix, strip, [&](auto segment, Share share) {
    constexpr int BYTES = Weights::STRIP_TILES * decltype(segment)::Format::BYTES;
    for (int offset = thread * LINE_BYTES; offset < BYTES; offset += threads * LINE_BYTES) {
      prefetch_to_l2(share.bytes + offset);
    }
  });
}

// A lane's operands for one tile, and what their products must be multiplied by: fp16 has too little range without.
struct TileInput {
  uint4 runs[HALVES];
  float scale = 1.0f;

  template <int COLUMNS>
  __device__ void load(const bf16* input, int tile) {
#pragma unroll
    for (int half = 0; half < HALVES; ++half) {
      const int column = tile * TILE_COLUMNS + half * HALF_COLUMNS + lane_index() % ROW_LANES * VECTOR;
      runs[half] = COLUMNS % TILE_COLUMNS == 0 || column < COLUMNS ? load_as<uint4>(input + column) : uint4{};
    }
    if constexpr (!OPERANDS_ARE_BF16) {
      constexpr u32 EXPONENT_BITS = 0x7f800000u;
      const Vector values[HALVES] = {Vector::unpack(runs[0]), Vector::unpack(runs[1])};
      const float own = fmaxf(values[0].largest_magnitude(), values[1].largest_magnitude());
      const float largest = fminf(fmaxf(reduce_lanes<ROW_LANES>(own, Largest{}), 1e-30f), 1e37f);
      scale = __uint_as_float(__float_as_uint(largest) & EXPONENT_BITS);
#pragma unroll
      for (int half = 0; half < HALVES; ++half) {
        runs[half] = (values[half] * fast_reciprocal(scale)).operands();
      }
    }
  }
};

// The sums of rows g and g + 8 over tiles `first`, `first` + STEP and so on. All eight columns of the mma are the token.
template <class Weights, int STEP>
__device__ inline float2 multiply_strip(const u8* matrix, int strip, const bf16* input, int first) {
  float2 sums = {};
  Weights::with_share(matrix, strip, [&](auto segment, Share share) {
    using Format = typename decltype(segment)::Format;
#pragma unroll UNROLLED_TILES
    for (int round = 0; round < ceil_div(Weights::STRIP_TILES, STEP); ++round) {
      const int tile = round * STEP + first;
      if (Weights::STRIP_TILES % STEP == 0 || tile < Weights::STRIP_TILES) {
        const Tile decoded = Format::decode(share.bytes + tile * Format::BYTES, lane_index());
        TileInput operands;
        operands.load<Weights::COLUMNS>(input, tile);
#pragma unroll
        for (int group = 0; group < Format::GROUPS; ++group) {
          float unscaled[4] = {};
#pragma unroll
          for (int half = group; half < HALVES; half += Format::GROUPS) {
            decoded.multiply(unscaled, half, operands.runs[half]);
          }
          sums.x = fmaf(unscaled[0] * operands.scale, decoded.scales[group][0], sums.x);
          sums.y = fmaf(unscaled[2] * operands.scale, decoded.scales[group][1], sums.y);
        }
      }
    }
  });
  return make_float2(sums.x * GAIN, sums.y * GAIN);
}
