// The host twin of kernels/arch/ptx/fp16.cuh, which says what each function does.
#pragma once

#include "builtins.h"

// It rounds twice, to a float and to an fp16, which differs from the instruction only if the first is inexact.
inline u32 fma_x2(u32 a, u32 b, u32 c) {
  using emulator::half_to_float;
  using emulator::pack_fp16x2;
  return pack_fp16x2(half_to_float(a) * half_to_float(b) + half_to_float(c),
                     half_to_float(a >> 16) * half_to_float(b >> 16) + half_to_float(c >> 16));
}

EMULATOR_INLINE void mma_m16n8k8(float (&c)[4], u32 top, u32 bottom, u32 b, emulator::Site site = emulator::here()) {
  emulator::mma_m16n8k8(c, top, bottom, b, site);
}

EMULATOR_INLINE void mma_m8n8k4(float (&d)[8], uint2 a, uint2 b, emulator::Site site = emulator::here()) {
  emulator::mma_m8n8k4(d, a.x, a.y, b.x, b.y, false, site);
}

EMULATOR_INLINE void mma_m8n8k4_along_k(float (&d)[8], uint2 a, uint2 b, emulator::Site site = emulator::here()) {
  emulator::mma_m8n8k4(d, a.x, a.y, b.x, b.y, true, site);
}
