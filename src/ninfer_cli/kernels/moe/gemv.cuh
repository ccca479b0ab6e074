// A warp's GEMV: one token times a range of a strip's tiles. Needs the parameters WARP_BUFFER_BYTES and CACHED.
//
// An expert's strip is so short that it is latency-bound. So a warp loads as many tiles at once as its buffer in shared
// memory holds, which for the usual shapes is all of them.
#pragma once

#include "moe/cache.cuh"

struct __align__(VECTOR_BYTES) WarpBuffer {
  u8 bytes[WARP_BUFFER_BYTES];
};

// Accumulates rows g and g + 8. All eight columns of the mma hold the same token.
template <class Format>
__device__ inline void multiply_tile(float2& sums, const u8* tiles, const bf16* inputs, int tile) {
  const Tile decoded = TileRange<Format>::decode(tiles, tile, lane_index());
  const bf16* run = inputs + tile * TILE_COLUMNS + lane_index() % ROW_LANES * VECTOR;
  uint4 runs[HALVES] = {load_as<uint4>(run), load_as<uint4>(run + HALF_COLUMNS)};
  float scale = 1.0f;
  if constexpr (!OPERANDS_ARE_BF16) {  // fp16 has too little range for activations
    constexpr u32 EXPONENT_BITS = 0x7f800000u;
    const Vector values[HALVES] = {Vector::unpack(runs[0]), Vector::unpack(runs[1])};
    const float own = fmaxf(values[0].abs_max(), values[1].abs_max());
    const float largest = fminf(fmaxf(warp_reduce<ROW_LANES>(own, Max{}), 1e-30f), 1e37f);
    scale = __uint_as_float(__float_as_uint(largest) & EXPONENT_BITS);
#pragma unroll
    for (int half = 0; half < HALVES; ++half) {
      runs[half] = (values[half] * fast_reciprocal(scale)).operands();
    }
  }
#pragma unroll
  for (int group = 0; group < Format::GROUPS; ++group) {
    float unscaled[4] = {};
#pragma unroll
    for (int half = group; half < HALVES; half += Format::GROUPS) {
      decoded.multiply(unscaled, half, runs[half]);
    }
    sums.x = fmaf(unscaled[0] * scale, decoded.scales[group][0], sums.x);
    sums.y = fmaf(unscaled[2] * scale, decoded.scales[group][1], sums.y);
  }
}

__device__ inline Location resident(const u8* matrix) {
  return locate<false>(matrix, 0, 0);
}

// Multiplies range `part` of PARTS. It calls ready() once the first weight loads are issued, and only then reads
// `input` or fills the cache.
template <class Weights, int PARTS, class Ready>
__device__ inline float2 multiply_strip(Location matrix, int strip, int part, const bf16* input, WarpBuffer& smem,
                                        Ready ready) {
  float2 sums = {};
  Weights::with_slice(matrix.source, strip, [&](auto segment, MatrixSlice slice) {
    using Format = typename decltype(segment)::Format;
    using Range = TileRange<Format>;
    constexpr int UNIT_BYTES = Range::bytes(Range::UNIT) + Range::UNIT * TILE_COLUMNS * sizeof(bf16);
    constexpr int PART_UNITS = ceil_div(Weights::STRIP_TILES / Range::UNIT, PARTS);
    constexpr int CHUNKS = ceil_div(PART_UNITS, WARP_BUFFER_BYTES / UNIT_BYTES);
    constexpr int PART_TILES = PART_UNITS * Range::UNIT;
    constexpr int CHUNK_TILES = ceil_div(PART_UNITS, CHUNKS) * Range::UNIT;
    const int end = min((part + 1) * PART_TILES, Weights::STRIP_TILES);
    bf16* inputs = reinterpret_cast<bf16*>(smem.bytes + Range::bytes(CHUNK_TILES));
#pragma unroll 1
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      const int first = part * PART_TILES + chunk * CHUNK_TILES;
      const int tiles = min(CHUNK_TILES, end - first);
      for (int at = lane_index() * VECTOR_BYTES; at < Range::bytes(tiles); at += WARP * VECTOR_BYTES) {
        cp_async(smem.bytes + at, slice.bytes + Range::bytes(first) + at);
      }
      if (chunk == 0) {
        ready();
      }
      for (int at = lane_index() * VECTOR; at < tiles * TILE_COLUMNS; at += WARP * VECTOR) {
        const int column = first * TILE_COLUMNS + at;
        cp_async_zfill(inputs + at, input + column, column < Weights::COLUMNS);
      }
      cp_async_commit();
      cp_async_wait<0>();
      __syncwarp();
      if (CACHED && matrix.source != matrix.device) {
        u8* place = matrix.device + (slice.bytes - matrix.source) + Range::bytes(first);
        for (int at = lane_index() * VECTOR_BYTES; at < Range::bytes(tiles); at += WARP * VECTOR_BYTES) {
          store_as(place + at, load_as<uint4>(smem.bytes + at));
        }
      }
#pragma unroll 4
      for (int tile = 0; tile < tiles; ++tile) {
        multiply_tile<Format>(sums, smem.bytes, inputs, tile);
      }
      __syncwarp();
    }
  });
  return make_float2(sums.x * GAIN, sums.y * GAIN);
}
