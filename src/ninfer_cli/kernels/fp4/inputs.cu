// Quantises activations to NVFP4, as the tiles of formats/fp4_operands.cuh. Each token's fp32 scale makes its largest
// block scale 448.
//
// Parameters: WIDTH, a multiple of 64.
// Grid: (tokens). A row stays in registers while its largest value is found.

#include "formats/fp4_operands.cuh"
#include "scaled/codecs.cuh"

constexpr int TILES = WIDTH / TILE_COLUMNS;
constexpr int ITERS = ceil_div(WIDTH, THREADS * VECTOR);
constexpr float MAX_CODE = 6.0f;
constexpr float MAX_VALUE = MAX_CODE * kv::MAX_E4M3;
constexpr float MIN_BLOCK_SCALE = 0x1p-9f;

using WarpMaxima = u32[THREADS / WARP];
static_assert(sizeof(WarpMaxima) <= SHARED_BYTES && WIDTH % TILE_COLUMNS == 0);

__device__ inline u32 nearest_codes(const Vector& x, float block_scale) {
  constexpr u32 SIGN = 1 << (CODE_BITS - 1);
  u32 codes = 0;
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) {
    const u32 level = kv::E2M1::nearest(fminf(kv::quotient(fabsf(x.at[i]), block_scale), MAX_CODE));
    codes |= (x.at[i] < 0.0f ? level | SIGN : level) << i * CODE_BITS;
  }
  return codes;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    fp4_inputs(const bf16* input, int input_stride, TokenTile* tiles, float* scales) {
  pdl_launch_dependents();
  pdl_wait();
  const int token = blockIdx.x;
  const int member = token % GROUP_TOKENS;
  Vector values[ITERS];
  AbsMax largest = {};
#pragma unroll
  for (int i = 0; i < ITERS; ++i) {
    const int column = (i * THREADS + threadIdx.x) * VECTOR;
    values[i] = column < WIDTH ? Vector::load(input + u64(token) * input_stride + column) : Vector{};
    largest.include(values[i]);
  }
  const float scale = AbsMax{block_reduce(largest.bits, shared_memory<WarpMaxima>(), Max{})}.value() / MAX_VALUE;
#pragma unroll
  for (int i = 0; i < ITERS; ++i) {
    const int column = (i * THREADS + threadIdx.x) * VECTOR;
    const Vector scaled = values[i] * fast_reciprocal(scale);
    const float wanted = kv::abs_max<STEP_COLUMNS>(scaled) / MAX_CODE;
    const u32 block_scale = kv::E4M3::nearest(fminf(fmaxf(wanted, MIN_BLOCK_SCALE), kv::MAX_E4M3));
    if (column < WIDTH) {
      TokenTile& tile = tiles[tile_index<BLOCK_GROUPS>(token / GROUP_TOKENS, column / TILE_COLUMNS, TILES)];
      const int run = column % TILE_COLUMNS / VECTOR;
      tile.codes[member][run % ROW_LANES][run / ROW_LANES] = nearest_codes(scaled, kv::E4M3::value_of(block_scale));
      if (column % STEP_COLUMNS == 0) {
        tile.steps[member][column % TILE_COLUMNS / STEP_COLUMNS] = block_scale;
      }
    }
  }
  if (threadIdx.x == 0) {
    scales[token] = scale;
  }
}
