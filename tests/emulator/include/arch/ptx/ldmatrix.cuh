// The host twin of kernels/arch/ptx/ldmatrix.cuh, which says what each function does.
#pragma once

#include "builtins.h"

EMULATOR_INLINE void ldmatrix_x4(u32 (&matrices)[4], const void* row, emulator::Site site = emulator::here()) {
  emulator::ldmatrix_x4(matrices, row, false, site);
}

EMULATOR_INLINE void ldmatrix_x4_trans(u32 (&matrices)[4], const void* row,
                                              emulator::Site site = emulator::here()) {
  emulator::ldmatrix_x4(matrices, row, true, site);
}

EMULATOR_INLINE u32 movmatrix_trans(u32 matrix, emulator::Site site = emulator::here()) {
  emulator::movmatrix_trans(&matrix, site);
  return matrix;
}
