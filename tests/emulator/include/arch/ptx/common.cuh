// The host twin of kernels/arch/ptx/common.cuh, which says what each function does.
#pragma once

#include "builtins.h"

template <class Layout>
inline Layout& shared_memory(emulator::Site site = emulator::here()) {
  return *static_cast<Layout*>(emulator::shared_memory(sizeof(Layout), site));
}

inline u32 shared_address(const void* pointer, emulator::Site site = emulator::here()) {
  return emulator::shared_address(pointer, site);
}

using emulator::half_to_float;
using emulator::pdl_wait;

inline u32 and_or(u32 value, u32 mask, u32 bits) {
  return (value & mask) | bits;
}

inline u32 permute_bytes(u32 low, u32 high, u32 selectors) {
  u32 result = __byte_perm(low, high, selectors & 0x7777);
  for (int i = 0; i < 4; ++i) {
    if (selectors >> 4 * i & 8) {
      result = result >> 8 * i & 0x80 ? result | 0xffu << 8 * i : result & ~(0xffu << 8 * i);
    }
  }
  return result;
}

inline u32 repeat_half(u32 pair, int which) {
  return (pair >> 16 * which & 0xffff) * 0x10001u;
}

template <class Value>
inline const Value* opaque(const Value* pointer) {
  return pointer;
}

namespace emulator {

inline float flush_to_zero(float x) {
  return fabsf(x) < __FLT_MIN__ ? __builtin_copysignf(0.0f, x) : x;
}

}  // namespace emulator

inline float fast_exp2(float x) {
  return emulator::flush_to_zero(exp2f(x));
}

inline float fast_reciprocal(float x) {
  return emulator::flush_to_zero(1.0f / emulator::flush_to_zero(x));
}

inline void prefetch_to_l2(const void*) {}

inline void pdl_launch_dependents() {}

using emulator::pack_fp16x2;

inline uint4 load_global_or_zero(const void* global, bool valid) {
  return valid ? *static_cast<const uint4*>(global) : uint4{};
}
