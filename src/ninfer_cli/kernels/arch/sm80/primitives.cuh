// The instructions that kernels are written against, for sm_80 and newer. All inline PTX is here.
//
// Fragments of mma.m16n8k16, for lane = 4 * g + c. Each 32-bit register holds two neighbouring k, the lower one low.
//   A (16 x 16): a[0] = (row g, k 2c), a[1] = (row g + 8, k 2c), a[2] = (row g, k 2c + 8), a[3] = (row g + 8, k 2c + 8)
//   B (16 x 8):  b0 = (k 2c, column g), b1 = (k 2c + 8, column g)
//   C (16 x 8):  c[0], c[1] = (row g, columns 2c and 2c + 1); c[2], c[3] = the same of row g + 8
#pragma once

// An *operand* is the 16-bit float that this tier's tensor cores take. Activations between kernels are always bf16.
constexpr bool OPERANDS_ARE_BF16 = true;

// The block's dynamic shared memory.
template <class Layout>
__device__ inline Layout& shared_memory() {
  extern __shared__ __align__(128) u8 dynamic_shared[];
  return *reinterpret_cast<Layout*>(dynamic_shared);
}

__device__ inline u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

__device__ inline float half_to_float(u16 half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
}

// Two floats as a pair of bf16, rounded to nearest even.
__device__ inline u32 pack_pair(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Two floats as a pair of operands. A finite value never becomes an infinity short of bf16's own range.
__device__ inline u32 pack_operands(float low, float high) {
  return pack_pair(low, high);
}

// a - b on pairs of operands.
__device__ inline u32 subtract_pairs(u32 a, u32 b) {
  constexpr u32 MINUS_ONES = 0xbf80bf80u;
  u32 difference;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(difference) : "r"(b), "r"(MINUS_ONES), "r"(a));
  return difference;
}

// (value & mask) | bits, in one instruction.
__device__ inline u32 and_or(u32 value, u32 mask, u32 bits) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(value), "r"(mask), "r"(bits));
  return result;
}

__device__ inline float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__device__ inline float fast_reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// c += a b, on operands. The whole warp takes part.
__device__ inline void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Four 8 x 8 matrices of 16-bit values from shared memory. Lane 8i + r points at row r of matrix i,
// and lane 4g + c receives in matrices[i] columns 2c and 2c + 1 of its row g.
__device__ inline void load_matrices(u32 (&matrices)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(shared_address(row))
               : "memory");
}

// The same, but lane 4g + c receives rows 2c and 2c + 1 of column g.
__device__ inline void load_matrices_transposed(u32 (&matrices)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(shared_address(row))
               : "memory");
}

// The transpose of an 8 x 8 matrix of 16-bit values of which lane 4g + c holds columns 2c and 2c + 1 of row g.
__device__ inline u32 transpose_matrix(u32 matrix) {
  u32 transposed;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(transposed) : "r"(matrix));
  return transposed;
}

// Starts a copy of 16 aligned bytes. It belongs to the group that this thread commits next.
__device__ inline void copy_async(void* shared, const void* global) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)), "l"(global) : "memory");
}

// The same if `valid`; otherwise it writes zeros and reads nothing.
__device__ inline void copy_async_or_zero(void* shared, const void* global, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global),
               "r"(valid ? VECTOR_BYTES : 0)
               : "memory");
}

__device__ inline void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until at most PENDING of this thread's latest groups are unfinished. Other threads also need a barrier.
template <int PENDING>
__device__ inline void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

__device__ inline void prefetch_to_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// Programmatic dependent launch. A kernel may start once every block of the previous one has called
// release_next_kernel. Until it has called wait_for_previous_kernel it must write no global memory, and read none
// that this pass writes. Such memory is never read through __restrict__ or __ldg, which could move above the wait.
// Every block waits, even one with no work, so that a kernel's end implies the end of all before it.
__device__ inline void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
