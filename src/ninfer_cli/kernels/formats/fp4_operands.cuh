// The operands of fp4/gemm.cu: the fragments of arch/ptx/fp4.cuh, laid out so that a block reads straight runs.
//
// Each operand is [block][tile of 64 columns][the block's strips, or its groups of eight tokens].
#pragma once

#include "arch/ptx/fp4.cuh"

constexpr int BLOCK_STRIPS = 8;
constexpr int GROUP_TOKENS = 8;
constexpr int BLOCK_GROUPS = 16;
constexpr int STEP_COLUMNS = 16;
constexpr int TILE_STEPS = TILE_COLUMNS / STEP_COLUMNS;
constexpr int CODE_BITS = 4;

struct __align__(16) WeightTile {
  uint4 codes[WARP];
  u32 steps[SIDE_ROWS][SIDES];
};

struct __align__(16) TokenTile {
  u32 codes[GROUP_TOKENS][ROW_LANES][HALVES];
  u8 steps[GROUP_TOKENS][TILE_STEPS];
};

// Where one tile of a strip or a group lies. A block has MEMBERS of those, and each has `tiles`.
template <int MEMBERS>
__device__ inline u64 tile_index(int member, int tile, int tiles) {
  return (u64(member / MEMBERS) * tiles + tile) * MEMBERS + member % MEMBERS;
}
