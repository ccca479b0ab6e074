// Block-scaled FP4 MMA, which only sm_120a has. The operands are E2M1 codes, eight to a register from its lowest bits,
// with an unsigned E4M3 block scale for each 16 k. For lane = 4g + c:
//   A (16 x 64): a.x = (row g, k 8c), a.y = (row g + 8, k 8c), a.z = (row g, k 32 + 8c), a.w = (row g + 8, k 32 + 8c)
//   B (64 x 8):  b.x = (k 8c, column g), b.y = (k 32 + 8c, column g)
//   Scales, a byte for each 16 k: lane 4g gives those of row g and of column g, and lane 4g + 1 those of row g + 8.
// C is as in mma.
#pragma once

__device__ inline void mma_fp4(float (&c)[4], uint4 a, u32 a_scales, uint2 b, u32 b_scales) {
  asm("mma.sync.aligned.m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X.f32.e2m1.e2m1.f32.ue4m3 "
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3}, %10, {0, 0}, %11, {0, 0};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y), "r"(a_scales), "r"(b_scales));
}
