// The host twin of kernels/arch/ptx/wgmma.cuh, which says what each function does. A product is done at once.
#pragma once

#include "common/swizzled_tile.cuh"

// The hardware permutes 16-byte runs by three bits of their address.
inline u32 swizzled_value(SmemDescriptor tile, int row, int column) {
  const u32 address = tile.bits * VECTOR_BYTES + (row * SWIZZLE_COLUMNS + column) * sizeof(operand);
  return load_as<operand>(&shared_memory<u8>() + (address ^ (address >> 7 & 7) << 4));
}

inline u32 swizzled_pair(SmemDescriptor tile, int row, int column) {
  return swizzled_value(tile, row, column) | swizzled_value(tile, row, column + 1) << 16;
}

template <int FRAGMENTS>
inline void wgmma_rs(float (*sums)[4], const u32 (&a)[4], SmemDescriptor b, bool adds) {
  const int g = lane_index() / 4;
  const int k = lane_index() % 4 * 2;
  for (int i = 0; i < FRAGMENTS; ++i) {
    for (float& sum : sums[i]) {
      sum = adds ? sum : 0.0f;
    }
    mma(sums[i], a, swizzled_pair(b, 8 * i + g, k), swizzled_pair(b, 8 * i + g, k + 8));
  }
}

inline void wgmma_ss(float (*sums)[4], SmemDescriptor a, SmemDescriptor b, bool adds) {
  const int row = warp_index() % 4 * 16 + lane_index() / 4;
  const int k = lane_index() % 4 * 2;
  const u32 held[] = {swizzled_pair(a, row, k), swizzled_pair(a, row + 8, k), swizzled_pair(a, row, k + 8),
                      swizzled_pair(a, row + 8, k + 8)};
  wgmma_rs<8>(sums, held, b, adds);
}

inline void wgmma_rs_trans(float (*sums)[4], const u32 (&a)[4], SmemDescriptor b) {
  const int k = lane_index() % 4 * 2;
  for (int i = 0; i < 8; ++i) {
    const int column = 8 * i + lane_index() / 4;
    auto pair = [&](int row) { return swizzled_value(b, row, column) | swizzled_value(b, row + 1, column) << 16; };
    mma(sums[i], a, pair(k), pair(k + 8));
  }
}

template <class Registers>
inline void fence_registers(Registers&) {}

inline void wgmma_fence() {}

inline void wgmma_commit() {}

template <int PENDING>
inline void wgmma_wait() {}

inline void fence_proxy_async() {}

template <int REGISTERS>
inline void setmaxnreg_dec() {}

template <int REGISTERS>
inline void setmaxnreg_inc() {}
