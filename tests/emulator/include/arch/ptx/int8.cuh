// The host twin of kernels/arch/ptx/int8.cuh, which says what the function does.
#pragma once

#include "builtins.h"

EMULATOR_INLINE void mma_s8(int (&c)[4], const u32 (&a)[4], u32 b0, u32 b1, emulator::Site site = emulator::here()) {
  emulator::mma_s8(c, a, b0, b1, site);
}
