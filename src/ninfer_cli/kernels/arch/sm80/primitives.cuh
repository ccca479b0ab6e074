// The primitives that kernels are written against, for sm_80 and newer. The other tiers offer the same names.
// All inline PTX is in arch/ptx, which says what each does. The rest of arch/ is plain C++ on top of it.
//
// Fragments of mma.m16n8k16, for lane = 4 * g + c. Each 32-bit register holds two neighbouring k, the lower one low.
//   A (16 x 16): a[0] = (row g, k 2c), a[1] = (row g + 8, k 2c), a[2] = (row g, k 2c + 8), a[3] = (row g + 8, k 2c + 8)
//   B (16 x 8):  b0 = (k 2c, column g), b1 = (k 2c + 8, column g)
//   C (16 x 8):  c[0], c[1] = (row g, columns 2c and 2c + 1); c[2], c[3] = the same of row g + 8
#pragma once

#include "arch/ptx/common.cuh"

#include "arch/ptx/cp_async.cuh"
#include "arch/ptx/bf16.cuh"
#include "arch/ptx/int8.cuh"
#include "arch/ptx/ldmatrix.cuh"
#include "arch/ptx/redux.cuh"

// An *operand* is the 16-bit float that this tier's tensor cores take. Activations between kernels are always bf16.
constexpr bool OPERANDS_ARE_BF16 = true;

// Packs two floats as a pair of operands. A value within bf16's range stays finite.
__device__ inline u32 pack_operands(float low, float high) {
  return pack_bf16x2(low, high);
}

#include "arch/tile_mma.cuh"
