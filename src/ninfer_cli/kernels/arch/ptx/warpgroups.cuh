// Hopper's wgmma, for which four warps multiply 64 rows together while they go on with other work. It needs sm_90a.
// Sums and operands in registers are laid out as for mma, 16 rows to a warp. The emulator has no twin of these.
#pragma once

constexpr int WARPGROUP = 4 * WARP;
constexpr int SLAB_COLUMNS = 64;
constexpr int SWIZZLE_ROWS = 8;
constexpr int SWIZZLE_BYTES = SWIZZLE_ROWS * SLAB_COLUMNS * sizeof(operand);

// Operands in shared memory, aligned to SWIZZLE_BYTES. A row's eight runs are permuted by the row's low bits.
template <int ROWS>
struct Slab {
  uint4 runs[ROWS][SLAB_COLUMNS / VECTOR];

  __device__ uint4* run(int row, int index) {
    return &runs[row][index ^ row % SWIZZLE_ROWS];
  }
};

// How the instruction finds part of a slab: the low half of its descriptor, which holds the address.
struct SlabPlace {
  u32 bits;

  __device__ static SlabPlace of(const void* slab) {
    return {shared_address(slab) / VECTOR_BYTES};
  }

  // `row` is a multiple of 8, and may reach into the slabs that follow; `column` is a multiple of 16.
  __device__ SlabPlace at(int row, int column) const {
    return {bits + (row * SLAB_COLUMNS + column) / VECTOR};
  }

  __device__ u64 descriptor() const {
    constexpr u64 GROUP_STRIDE = u64(SWIZZLE_BYTES / VECTOR_BYTES) << 32;
    constexpr u64 SWIZZLE_128 = 1ull << 62;
    return SWIZZLE_128 | GROUP_STRIDE | bits;
  }
};

#define SUM_NAMES                                                                                           \
  "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, " \
  "%22, %23, %24, %25, %26, %27, %28, %29, %30, %31}"
#define FRAGMENT(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define SUMS FRAGMENT(0), FRAGMENT(1), FRAGMENT(2), FRAGMENT(3), FRAGMENT(4), FRAGMENT(5), FRAGMENT(6), FRAGMENT(7)

// sums[m][n] (+)= sum over k < 16 of a[m][k] * b[n][k], for eight fragments of n.
__device__ inline void start_by_rows(float (*sums)[4], SlabPlace a, SlabPlace b, bool adds) {
  asm volatile("{.reg .pred adds; setp.ne.b32 adds, %34, 0;"
               "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 " SUM_NAMES ", %32, %33, adds, 1, 1, 0, 0;}"
               : SUMS
               : "l"(a.descriptor()), "l"(b.descriptor()), "r"(int(adds)));
}

// sums[m][n] += sum over k < 16 of a[m][k] * b[k][n].
__device__ inline void start_by_columns(float (*sums)[4], const u32 (&a)[4], SlabPlace b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 " SUM_NAMES
               ", {%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
               : SUMS
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor()));
}

#undef SUMS
#undef FRAGMENT
#undef SUM_NAMES

// Keeps the compiler from moving a use of these registers across this place.
template <int FRAGMENTS>
__device__ inline void pin(float (&sums)[FRAGMENTS][4]) {
#pragma unroll
  for (int i = 0; i < FRAGMENTS * 4; ++i) {
    asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
  }
}

template <int FRAGMENTS>
__device__ inline void pin(u32 (&operands)[FRAGMENTS][4]) {
#pragma unroll
  for (int i = 0; i < FRAGMENTS * 4; ++i) {
    asm volatile("" : "+r"(operands[i / 4][i % 4])::"memory");
  }
}

// Products are started between the first two, and their registers are left alone until the third.
__device__ inline void begin_products() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ inline void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

__device__ inline void wait_products() {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

// A barrier for the block, which warps may reach at different places. Products then see what all had stored.
template <int BLOCK_THREADS>
__device__ inline void share_with_products() {
  asm volatile("fence.proxy.async.shared::cta; barrier.sync 1, %0;" ::"n"(BLOCK_THREADS) : "memory");
}
