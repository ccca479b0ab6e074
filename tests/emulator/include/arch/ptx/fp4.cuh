// The host twin of kernels/arch/ptx/fp4.cuh, which says what the function does.
#pragma once

#include "builtins.h"

EMULATOR_INLINE void mma_fp4(float (&c)[4], uint4 a, u32 a_scales, uint2 b, u32 b_scales,
                             emulator::Site site = emulator::here()) {
  const u32 codes[] = {a.x, a.y, a.z, a.w, b.x, b.y};
  emulator::mma_fp4(c, codes, a_scales, b_scales, site);
}
