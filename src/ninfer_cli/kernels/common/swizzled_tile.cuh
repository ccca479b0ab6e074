// The 128-byte swizzled layout in which wgmma reads operands from shared memory.
#pragma once

constexpr int WARPGROUP = 4 * WARP;
constexpr int SWIZZLE_COLUMNS = 64;
constexpr int SWIZZLE_ROWS = 8;
constexpr int SWIZZLE_BYTES = SWIZZLE_ROWS * SWIZZLE_COLUMNS * sizeof(operand);

// A row's eight 16-byte runs are permuted by the row's low bits.
__device__ inline int swizzled(int row, int index) {
  return index ^ row % SWIZZLE_ROWS;
}

// The block's shared memory, aligned up to SWIZZLE_BYTES. The launch must allow that many bytes more.
template <class Layout>
__device__ inline Layout& swizzled_memory() {
  u8* unaligned = &shared_memory<u8>();
  return *reinterpret_cast<Layout*>(unaligned + -shared_address(unaligned) % SWIZZLE_BYTES);
}

// A tile must be aligned to SWIZZLE_BYTES.
template <int ROWS>
struct SwizzledTile {
  uint4 runs[ROWS][SWIZZLE_COLUMNS / VECTOR];

  __device__ uint4* run(int row, int index) {
    return &runs[row][swizzled(row, index)];
  }
};

// A wgmma matrix descriptor. Only its low half, which holds the address, varies.
struct SmemDescriptor {
  u32 bits;

  __device__ static SmemDescriptor of(const void* tile) {
    return {shared_address(tile) / VECTOR_BYTES};
  }

  // `row` is a multiple of 8, and may reach into the tiles that follow; `column` is a multiple of 16.
  __device__ SmemDescriptor at(int row, int column) const {
    return {bits + (row * SWIZZLE_COLUMNS + column) / VECTOR};
  }

  __device__ u64 descriptor() const {
    constexpr u64 GROUP_STRIDE = u64(SWIZZLE_BYTES / VECTOR_BYTES) << 32;
    constexpr u64 SWIZZLE_128 = 1ull << 62;
    return SWIZZLE_128 | GROUP_STRIDE | bits;
  }
};
