// The host twin of kernels/arch/ptx/warpgroups.cuh, which says what each function does. A product is done at once.
#pragma once

#include "common/swizzled_tile.cuh"

// The hardware permutes 16-byte runs by three bits of their address.
inline u32 slab_value(SlabPlace place, int row, int column) {
  const u32 address = place.bits * VECTOR_BYTES + (row * SLAB_COLUMNS + column) * sizeof(operand);
  return load_as<operand>(&shared_memory<u8>() + (address ^ (address >> 7 & 7) << 4));
}

inline u32 slab_pair(SlabPlace place, int row, int column) {
  return slab_value(place, row, column) | slab_value(place, row, column + 1) << 16;
}

template <int FRAGMENTS>
inline void start_held_rows(float (*sums)[4], const u32 (&a)[4], SlabPlace b, bool adds) {
  const int g = lane_index() / 4;
  const int k = lane_index() % 4 * 2;
  for (int i = 0; i < FRAGMENTS; ++i) {
    for (float& sum : sums[i]) {
      sum = adds ? sum : 0.0f;
    }
    mma(sums[i], a, slab_pair(b, 8 * i + g, k), slab_pair(b, 8 * i + g, k + 8));
  }
}

inline void start_by_rows(float (*sums)[4], SlabPlace a, SlabPlace b, bool adds) {
  const int row = warp_index() % 4 * 16 + lane_index() / 4;
  const int k = lane_index() % 4 * 2;
  const u32 held[] = {slab_pair(a, row, k), slab_pair(a, row + 8, k), slab_pair(a, row, k + 8),
                      slab_pair(a, row + 8, k + 8)};
  start_held_rows<8>(sums, held, b, adds);
}

inline void start_by_columns(float (*sums)[4], const u32 (&a)[4], SlabPlace b) {
  const int k = lane_index() % 4 * 2;
  for (int i = 0; i < 8; ++i) {
    const int column = 8 * i + lane_index() / 4;
    auto pair = [&](int row) { return slab_value(b, row, column) | slab_value(b, row + 1, column) << 16; };
    mma(sums[i], a, pair(k), pair(k + 8));
  }
}

template <class Registers>
inline void pin(Registers&) {}

inline void begin_products() {}

inline void commit_products() {}

template <int PENDING>
inline void wait_products() {}

inline void share_with_products() {}

template <int REGISTERS>
inline void give_up_registers() {}

template <int REGISTERS>
inline void take_registers() {}
