// Decoded weight tiles as operand A of Hopper's wgmma.
#pragma once

#include "arch/ptx/wgmma.cuh"

constexpr int FRAGMENT_TOKENS = 8;
constexpr int WGMMA_K = 16;

// A lane's A fragments for one of a tile's PARTS. They are its codes if EXACT, and otherwise its weights in bf16.
template <int PARTS, bool EXACT>
struct Operands {
  static constexpr int WGMMAS = TILE_COLUMNS / WGMMA_K / PARTS;

  u32 fragments[WGMMAS][4];
  float scales[SIDES];  // if EXACT

  __device__ static Operands of(const Tile& tile, int part) {
    Operands operands = {{}, {tile.scales[part][0], tile.scales[part][1]}};
#pragma unroll
    for (int i = 0; i < 4 * WGMMAS; ++i) {
      const int pair = part * 4 * WGMMAS + i;
      const float scale = tile.scales[pair / VECTOR][pair % SIDES] * GAIN;
      operands.fragments[i / 4][i % 4] = EXACT ? tile.pairs[pair] : scaled(tile.pairs[pair], scale);
    }
    return operands;
  }

  // A scale has more bits than bf16, so it is applied as a high and a low part.
  __device__ static u32 scaled(u32 pair, float scale) {
    constexpr u32 MINUS_ZEROS = 0x80008000u;
    const u32 high = pack_bf16x2(scale, scale);
    const float rest = scale - low_of(high);
    return fma_x2(pair, high, fma_x2(pair, pack_bf16x2(rest, rest), MINUS_ZEROS));
  }

  // Issues the wgmma instructions. They overwrite `sums` if EXACT, and otherwise accumulate.
  template <int FRAGMENTS>
  __device__ void start(float (&sums)[FRAGMENTS][4], SmemDescriptor inputs, int part) {
    constexpr int WGMMA_FRAGMENTS = FRAGMENTS > 16 ? FRAGMENTS / 2 : FRAGMENTS;  // in one instruction
    fence_registers(sums);
    fence_registers(fragments);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < WGMMAS; ++k) {
#pragma unroll
      for (int first = 0; first < FRAGMENTS; first += WGMMA_FRAGMENTS) {
        const SmemDescriptor descriptor = inputs.at(first * FRAGMENT_TOKENS, (part * WGMMAS + k) * WGMMA_K);
        wgmma_rs<WGMMA_FRAGMENTS>(sums + first, fragments[k], descriptor, !EXACT || k > 0);
      }
    }
    wgmma_commit();
  }

  // Waits for them. If EXACT they wrote `unscaled`, which is scaled and added to `sums`.
  template <int FRAGMENTS>
  __device__ void finish(float (&sums)[FRAGMENTS][4], float (&unscaled)[FRAGMENTS][4]) {
    wgmma_wait<0>();
    fence_registers(EXACT ? unscaled : sums);
    fence_registers(fragments);
    if constexpr (EXACT) {
#pragma unroll
      for (int i = 0; i < FRAGMENTS * 4; ++i) {
        sums[i / 4][i % 4] = fmaf(unscaled[i / 4][i % 4], scales[i % 4 / 2], sums[i / 4][i % 4]);
      }
    }
  }
};
