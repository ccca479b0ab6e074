// Arithmetic on fp16, for the tiers without bf16.
#pragma once

// Returns a * b + c on pairs of operands. Subnormals are not flushed, and cost nothing extra.
__device__ inline u32 fma_x2(u32 a, u32 b, u32 c) {
  u32 result;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// Half of an m16n8k16, from sm_75 on: `top` and `bottom` are rows g and g + 8 of A at k 2c, and `b` is column g there.
__device__ inline void mma_m16n8k8(float (&c)[4], u32 top, u32 bottom, u32 b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(top), "r"(bottom), "r"(b));
}

// Four separate MMAs D += A B of 8 x 4 by 4 x 8. Lanes 4q + c and 16 + 4q + c, for c < 4, work on MMA q.
// With h = lane / 16 and i < 4, a lane gives A[4h + i][c] in `a` and B[c][4h + i] in `b`.
// For i, j, v < 2, its d[4v + 2i + j] is D[4h + 2i + c % 2][4v + 2 * (c / 2) + j].
__device__ inline void mma_m8n8k4(float (&d)[8], uint2 a, uint2 b) {
  asm("mma.sync.aligned.m8n8k4.col.row.f32.f16.f16.f32 {%0,%1,%2,%3,%4,%5,%6,%7}, {%8,%9}, {%10,%11}, "
      "{%0,%1,%2,%3,%4,%5,%6,%7};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7])
      : "r"(a.x), "r"(a.y), "r"(b.x), "r"(b.y));
}

// The same with both operands transposed: a lane gives A[4h + c][i] in `a` and B[i][4h + c] in `b`.
__device__ inline void mma_m8n8k4_along_k(float (&d)[8], uint2 a, uint2 b) {
  asm("mma.sync.aligned.m8n8k4.row.col.f32.f16.f16.f32 {%0,%1,%2,%3,%4,%5,%6,%7}, {%8,%9}, {%10,%11}, "
      "{%0,%1,%2,%3,%4,%5,%6,%7};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7])
      : "r"(a.x), "r"(a.y), "r"(b.x), "r"(b.y));
}
