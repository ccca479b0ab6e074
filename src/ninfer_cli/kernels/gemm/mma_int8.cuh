// The Stage and InputLoader of gemm/mma_pipeline.cuh for segments that are multiplied on the INT8 tensor cores.
//
// Their tiles start with Seg::CODE_BITS words a lane, laid out as in formats/grouped.cuh. Each code is shifted to the
// top of a byte. The activations are laid out as in inputs/int8.cuh.
#pragma once

#include "inputs/int8.cuh"
#include "formats/parts.cuh"
#include "gemm/mma_pipeline.cuh"

template <class Seg>
struct __align__(LINE_BYTES) Stage<Seg, true> : WeightStage<Seg> {
  using Base = WeightStage<Seg>;
  using Format = typename Seg::Format;
  static constexpr int BITS = Seg::CODE_BITS;
  static constexpr int SHIFT = 8 - BITS;
  static constexpr float SUMS_GAIN = 1.0f / (1 << SHIFT);

  struct InputTile {
    uint4 codes[TILE_M][ROW_LANES];
    float scales[ceil_div(TILE_M, 4) * 4];
  };
  static_assert(sizeof(InputTile) == int8_tile_bytes(TILE_M));

  InputTile inputs[Base::TILES];

  // Returns register `index` of the A fragment for one half of the tile.
  __device__ static u32 four_codes(const u32 (&words)[BITS], int half, int index) {
    constexpr u32 SIGNS = 0x80808080u;
    u32 codes = 0;
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const int pair = pair_index(half, index % SIDES, pair_in_word(BITS, index / SIDES, which));
      Grouped<BITS>::for_pieces(pair, [&](int word, int from, int in_code, int width) {
        const int to = 8 * which + SHIFT + in_code;
        const u32 moved = to > from ? words[word] << (to - from) : words[word] >> (from - to);
        codes |= moved & Grouped<BITS>::mask(width) << to;
      });
    }
    return codes ^ SIGNS;
  }

  __device__ void multiply_tile(int tile, typename Base::Sums& sums) const {
    const u32 lane = lane_index();
    u32 fragments[Base::WARP_STRIPS][HALVES][4];
    Tile decoded[Base::WARP_STRIPS];  // only the scales are used
#pragma unroll
    for (int strip = 0; strip < Base::WARP_STRIPS; ++strip) {
      u32 words[BITS];
      formats::LaneWords<BITS>::load(this->own_tiles(strip) + Base::Range::tile_at(tile), lane, words);
      decoded[strip] = Base::Range::decode(this->own_tiles(strip), tile, lane);
#pragma unroll
      for (int i = 0; i < HALVES * 4; ++i) {
        fragments[strip][i / 4][i % 4] = four_codes(words, i / 4, i % 4);
      }
    }
#pragma unroll
    for (int t = 0; t < TOKEN_TILES; ++t) {
      const uint4 run = inputs[tile].codes[(t * MMA_TOKENS + lane / ROW_LANES) % TILE_M][lane % ROW_LANES];
      const float2 scales = load_as<float2>(inputs[tile].scales + (t * MMA_TOKENS + lane % ROW_LANES * 2) % TILE_M);
#pragma unroll
      for (int strip = 0; strip < Base::WARP_STRIPS; ++strip) {
#pragma unroll
        for (int group = 0; group < Format::GROUPS; ++group) {
          // An integer sum that starts at MAGIC_BITS reads as the float MAGIC + sum, which saves a conversion.
          int int_sums[4] = {MAGIC_BITS, MAGIC_BITS, MAGIC_BITS, MAGIC_BITS};
#pragma unroll
          for (int half = group; half < HALVES; half += Format::GROUPS) {
            mma_s8(int_sums, fragments[strip][half], half ? run.z : run.x, half ? run.w : run.y);
          }
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const float scale = i % 2 ? scales.y : scales.x;
            const float unscaled = fmaf(__uint_as_float(int_sums[i]), scale, -MAGIC * scale);
            sums[strip][t][i] = fmaf(unscaled, decoded[strip].scales[group][i / 2], sums[strip][t][i]);
          }
        }
      }
    }
  }
};

template <class Seg>
struct InputLoader<Seg, true> {
  using SmemStage = Stage<Seg>;
  static constexpr int STAGE_BYTES = SmemStage::TILES * int8_tile_bytes(TILE_M);
  static constexpr int ALL_BYTES = Weights::STRIP_TILES * int8_tile_bytes(TILE_M);  // for TILE_M tokens

  const int in_stage = threadIdx.x * VECTOR_BYTES;
  int in_block;
  const u8* source;

  __device__ InputLoader(const Inputs& inputs, int first_token, int, int k_step)
      : in_block(k_step * STAGE_BYTES + in_stage),
        source(inputs.bytes + (first_token / TILE_M * ALL_BYTES + in_block)) {}

  __device__ void load_stage(SmemStage& stage) {
#pragma unroll
    for (int offset = 0; offset < STAGE_BYTES; offset += THREADS * VECTOR_BYTES) {
      if (in_stage + offset < STAGE_BYTES && (SmemStage::EVEN_K || in_block + offset < ALL_BYTES)) {
        cp_async(reinterpret_cast<u8*>(stage.inputs) + in_stage + offset, source + offset);
      }
    }
    in_block += STAGE_BYTES;
    source = opaque(source + STAGE_BYTES);
  }
};
