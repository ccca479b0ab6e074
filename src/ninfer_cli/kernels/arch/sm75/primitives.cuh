// The primitives of sm80/primitives.cuh for Turing: mma.m16n8k8 on fp16, and no cp.async.
#pragma once

#include "arch/ptx/common.cuh"
#include "arch/ptx/ldmatrix.cuh"

#include "arch/pre_ampere.cuh"
#include "arch/redux_fallback.cuh"

__device__ inline void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  mma_m16n8k8(c, a[0], a[1], b0);
  mma_m16n8k8(c, a[2], a[3], b1);
}

#include "arch/tile_mma.cuh"
