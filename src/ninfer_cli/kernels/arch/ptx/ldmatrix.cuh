// ldmatrix and movmatrix, from sm_75 on.
#pragma once

// Loads four 8 x 8 matrices of 16-bit values from shared memory. Lane 8i + r points at row r of matrix i,
// and lane 4g + c receives in matrices[i] columns 2c and 2c + 1 of its row g.
__device__ inline void ldmatrix_x4(u32 (&matrices)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(shared_address(row))
               : "memory");
}

// Like `ldmatrix_x4`, but lane 4g + c receives rows 2c and 2c + 1 of column g.
__device__ inline void ldmatrix_x4_trans(u32 (&matrices)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(shared_address(row))
               : "memory");
}

// Transposes an 8 x 8 matrix of 16-bit values of which lane 4g + c holds columns 2c and 2c + 1 of row g.
__device__ inline u32 movmatrix_trans(u32 matrix) {
  u32 transposed;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(transposed) : "r"(matrix));
  return transposed;
}
