// Repacks an NVFP4 matrix losslessly as the tiles of formats/fp4_operands.cuh, with a scale for each side of a strip.
//
// Parameters: Weights.
// Grid: (strips). A warp takes a tile at a time.

#include "formats/fp4_operands.cuh"

using formats::Fp8SubScales;
using formats::RawE2M1;

// Gathers the block scales of row g of one side. A stored word has the scales of one quarter of both halves.
__device__ inline u32 row_block_scales(const u8* stored, int g, int side) {
  u32 steps = 0;
#pragma unroll
  for (int block = 0; block < TILE_STEPS; ++block) {
    const u32 word = Fp8SubScales::Words::load(stored, g * ROW_LANES + block % 2 * Fp8SubScales::Words::LANES);
    steps |= (word >> 8 * formats::run_index(block / 2, side) & 0xff) << 8 * block;
  }
  return steps;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    fp4_weights(const u8* weights, WeightTile* tiles, float2* scales) {
  pdl_launch_dependents();
  pdl_wait();
  const int strip = blockIdx.x;
  const int lane = lane_index();
  const u8* first = weights + u64(strip) * Weights::STRIP_TILES * formats::Nvfp4::BYTES;
  for (int tile = warp_index(); tile < Weights::STRIP_TILES; tile += THREADS / WARP) {
    const u8* stored = first + tile * formats::Nvfp4::BYTES;
    u32 runs[formats::LANE_RUNS];
    RawE2M1::read_runs(stored, lane, runs);
    WeightTile& own = tiles[tile_index<BLOCK_STRIPS>(strip, tile, Weights::STRIP_TILES)];
    own.codes[lane] = make_uint4(runs[0], runs[1], runs[2], runs[3]);
    if (lane < TILE_ROWS) {
      own.steps[lane / SIDES][lane % SIDES] = row_block_scales(stored + RawE2M1::BYTES, lane / SIDES, lane % SIDES);
    }
  }
  if (threadIdx.x == 0) {
    constexpr float TO_TRUE_SCALE = GAIN / Fp8SubScales::SHORTFALL;
    const float2 stored = load_as<float2>(first + RawE2M1::BYTES + Fp8SubScales::Words::BYTES);
    scales[strip] = make_float2(stored.x * TO_TRUE_SCALE, stored.y * TO_TRUE_SCALE);
  }
}
