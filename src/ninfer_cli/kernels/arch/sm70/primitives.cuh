// The primitives of sm80/primitives.cuh for Volta: mma.m8n8k4 on fp16, and no ldmatrix, movmatrix or cp.async.
// As there, lane = 4g + c.
#pragma once

#include "arch/ptx/common.cuh"

#include "arch/pre_ampere.cuh"
#include "arch/redux_fallback.cuh"

namespace volta {

constexpr int QUAD = 4;
constexpr int SIDE = 8;

// For __byte_perm(x, y, ...).
constexpr u32 LOW_HALVES = 0x5410;
constexpr u32 HIGH_HALVES = 0x7632;

__device__ inline int lane() {
  return threadIdx.x % WARP;
}

// d += (top, bottom) b, over the eight k of one register of B.
//
// The eight lanes of an m8n8k4 already hold four rows of A, and in the end want those same rows of C. So A and C stay
// where they are, and only B is shuffled. The instruction's k is the lane's c. It takes the two halves of a register
// of A for two rows, whose products go to even and to odd lanes. Even lanes keep d[0..3], whose columns come from the
// lower half of the warp, and odd lanes keep d[4..7], from the upper half.
// Both halves are given the same value, so that every column adds its even k and then its odd k. A token's sums then
// do not depend on its position among the columns.
__device__ inline void multiply_pairs(float (&d)[8], u32 top, u32 bottom, u32 b) {
  const int upper = lane() / (WARP / 2);
  u32 columns[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int column = i / 2 * 4 + upper * 2 + i % 2;
    columns[i] = __shfl_sync(ALL_LANES, b, column * QUAD + lane() % QUAD);
  }
#pragma unroll
  for (int parity = 0; parity < 2; ++parity) {
    const u32 halves = parity == 0 ? LOW_HALVES : HIGH_HALVES;
    mma_m8n8k4(d, make_uint2(__byte_perm(top, top, halves), __byte_perm(bottom, bottom, halves)),
               make_uint2(__byte_perm(columns[0], columns[1], halves), __byte_perm(columns[2], columns[3], halves)));
  }
}

}  // namespace volta

__device__ inline void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  float d[8] = {c[0], c[1], c[2], c[3], c[0], c[1], c[2], c[3]};
  volta::multiply_pairs(d, a[0], a[1], b0);
  volta::multiply_pairs(d, a[2], a[3], b1);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    c[i] = volta::lane() % 2 == 0 ? d[i] : d[4 + i];
  }
}

// Rows 2c and 2c + 1 of column g are in the lanes that hold the pair g / 2 of those rows.
__device__ inline u32 movmatrix_trans(u32 matrix) {
  const int g = volta::lane() / volta::QUAD;
  const int c = volta::lane() % volta::QUAD;
  const int source = 2 * c * volta::QUAD + g / 2;
  const u32 even_row = __shfl_sync(ALL_LANES, matrix, source);
  const u32 odd_row = __shfl_sync(ALL_LANES, matrix, source + volta::QUAD);
  return __byte_perm(even_row, odd_row, g % 2 == 0 ? volta::LOW_HALVES : volta::HIGH_HALVES);
}

// A lane gets the address of row g of each matrix by a shuffle, and loads its own pair.
__device__ inline void ldmatrix_x4(u32 (&matrices)[4], const void* row) {
  const u8* shared = &shared_memory<u8>();
  const u32 own_offset = shared_address(row) - shared_address(shared);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const u32 offset = __shfl_sync(ALL_LANES, own_offset, i * volta::SIDE + volta::lane() / volta::QUAD);
    matrices[i] = reinterpret_cast<const u32*>(shared + offset)[volta::lane() % volta::QUAD];
  }
}

__device__ inline void ldmatrix_x4_trans(u32 (&matrices)[4], const void* row) {
  ldmatrix_x4(matrices, row);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    matrices[i] = movmatrix_trans(matrices[i]);
  }
}

#include "arch/sm70/tile_mma.cuh"
