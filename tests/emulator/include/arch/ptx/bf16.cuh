// The host twin of kernels/arch/ptx/bf16.cuh, which says what each function does.
#pragma once

#include "builtins.h"

using emulator::fma_x2;
using emulator::pack_bf16x2;

EMULATOR_INLINE void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1, emulator::Site site = emulator::here()) {
  emulator::mma(c, a, b0, b1, site);
}
