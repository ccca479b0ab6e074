// The host twin of kernels/arch/ptx/matrix_moves.cuh, which says what each function does.
#pragma once

#include "builtins.h"

EMULATOR_INLINE void load_matrices(u32 (&matrices)[4], const void* row, emulator::Site site = emulator::here()) {
  emulator::load_matrices(matrices, row, false, site);
}

EMULATOR_INLINE void load_matrices_transposed(u32 (&matrices)[4], const void* row,
                                              emulator::Site site = emulator::here()) {
  emulator::load_matrices(matrices, row, true, site);
}

EMULATOR_INLINE u32 transpose_matrix(u32 matrix, emulator::Site site = emulator::here()) {
  emulator::transpose_matrix(&matrix, site);
  return matrix;
}
