// W4A4 GEMM: NVFP4 weights times NVFP4 activations on sm_120a's block-scaled tensor cores.
//
// Parameters: TILES (along K), STAGE_TILES (which divides it), DEPTH (pipeline stages), Epilogue (StoreBf16,
// StoreSwiglu or AddResidual, which here only adds).
// Grid: (blocks along M, blocks along N). A warp takes WARP_STRIPS strips for WARP_GROUPS groups of tokens, and DEPTH -
// 1 stages are in flight while it reads one. Sums past the last strip or token are dropped.

#include "formats/fp4_operands.cuh"

constexpr int WARP_STRIPS = 4;
constexpr int WARP_GROUPS = 4;
constexpr int TOKEN_WARPS = BLOCK_GROUPS / WARP_GROUPS;
constexpr int K_STEPS = TILES / STAGE_TILES;
static_assert(THREADS == BLOCK_STRIPS / WARP_STRIPS * TOKEN_WARPS * WARP && TILES % STAGE_TILES == 0);

struct Stage {
  WeightTile weights[STAGE_TILES][BLOCK_STRIPS];
  TokenTile tokens[STAGE_TILES][BLOCK_GROUPS];
};

using Pipeline = Stage[DEPTH];
static_assert(sizeof(Pipeline) <= SHARED_BYTES);

template <class Target>
__device__ inline void load_run(Target& target, const void* source) {
  constexpr int BYTES = sizeof(Target);
#pragma unroll
  for (int first = 0; first < BYTES; first += THREADS * VECTOR_BYTES) {
    const int at = first + threadIdx.x * VECTOR_BYTES;
    if (at < BYTES) {
      cp_async(reinterpret_cast<u8*>(&target) + at, static_cast<const u8*>(source) + at);
    }
  }
}

template <class StoreEpilogue>
__device__ inline void finish(StoreEpilogue, const Outputs& outputs, OutputCoord coord, const float (&sums)[SIDES]) {
  StoreEpilogue::finish(outputs, coord, {}, sums);
}

__device__ inline void finish(AddResidual, const Outputs& outputs, OutputCoord coord, const float (&sums)[SIDES]) {
  float* row = static_cast<float*>(outputs.values) + u64(coord.token) * outputs.stride;
  row[coord.row(0)] += sums[0];
  row[coord.row(1)] += sums[1];
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    fp4_gemm(const WeightTile* weights, const float2* strip_scales, int strips, const TokenTile* inputs,
             const float* token_scales, int tokens, void* output, int stride) {
  pdl_launch_dependents();
  pdl_wait();
  Pipeline& pipeline = shared_memory<Pipeline>();
  const int lane = lane_index();
  const int g = lane / ROW_LANES;
  const int warp_strip = warp_index() / TOKEN_WARPS * WARP_STRIPS;
  const int warp_group = warp_index() % TOKEN_WARPS * WARP_GROUPS;
  const int first_strip = blockIdx.y * BLOCK_STRIPS;
  const int first_group = blockIdx.x * BLOCK_GROUPS;

  auto load_stage = [&](int k_step) {
    if (k_step < K_STEPS) {
      Stage& stage = pipeline[k_step % DEPTH];
      load_run(stage.weights, weights + tile_index<BLOCK_STRIPS>(first_strip, k_step * STAGE_TILES, TILES));
      load_run(stage.tokens, inputs + tile_index<BLOCK_GROUPS>(first_group, k_step * STAGE_TILES, TILES));
    }
    cp_async_commit();
  };
#pragma unroll 1
  for (int k_step = 0; k_step < DEPTH - 1; ++k_step) {
    load_stage(k_step);
  }

  float sums[WARP_STRIPS][WARP_GROUPS][4] = {};
#pragma unroll 1
  for (int k_step = 0; k_step < K_STEPS; ++k_step) {
    cp_async_wait<DEPTH - 2>();
    __syncthreads();
    load_stage(k_step + DEPTH - 1);
    const Stage& stage = pipeline[k_step % DEPTH];
#pragma unroll
    for (int tile = 0; tile < STAGE_TILES; ++tile) {
#pragma unroll
      for (int strip = 0; strip < WARP_STRIPS; ++strip) {
        const WeightTile& rows = stage.weights[tile][warp_strip + strip];
#pragma unroll
        for (int group = 0; group < WARP_GROUPS; ++group) {
          const TokenTile& columns = stage.tokens[tile][warp_group + group];
          const uint2 codes = load_as<uint2>(columns.codes[g][lane % ROW_LANES]);
          const u32 steps = load_as<u32>(columns.steps[g]);
          mma_fp4(sums[strip][group], rows.codes[lane], rows.steps[g][lane % SIDES], codes, steps);
        }
      }
    }
  }

#pragma unroll
  for (int strip = 0; strip < WARP_STRIPS; ++strip) {
#pragma unroll
    for (int i = 0; i < 2 * WARP_GROUPS; ++i) {
      const int token = (first_group + warp_group + i / 2) * GROUP_TOKENS + lane % ROW_LANES * 2 + i % 2;
      const OutputCoord coord = {token, first_strip + warp_strip + strip, g, true};
      if (token < tokens && coord.strip < strips) {
        const float2 scales = strip_scales[coord.strip];
        const float(&fragment)[4] = sums[strip][i / 2];
        const float top = fragment[i % 2] * scales.x * token_scales[token];
        const float bottom = fragment[2 + i % 2] * scales.y * token_scales[token];
        finish(Epilogue{}, Outputs{output, stride}, coord, {top, bottom});
      }
    }
  }
}
