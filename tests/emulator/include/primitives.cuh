// The host twin of kernels/arch/sm80/primitives.cuh, which says what each function does.
#pragma once

#include "builtins.h"

constexpr bool OPERANDS_ARE_BF16 = true;

template <class Layout>
inline Layout& shared_memory(emulator::Site site = emulator::here()) {
  return *static_cast<Layout*>(emulator::shared_memory(sizeof(Layout), site));
}

inline u32 shared_address(const void* pointer, emulator::Site site = emulator::here()) {
  return emulator::shared_address(pointer, site);
}

using emulator::commit_copies;
using emulator::half_to_float;
using emulator::pack_pair;
using emulator::subtract_pairs;
using emulator::wait_for_previous_kernel;

inline u32 pack_operands(float low, float high) {
  return pack_pair(low, high);
}

inline u32 and_or(u32 value, u32 mask, u32 bits) {
  return (value & mask) | bits;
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

EMULATOR_INLINE void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1, emulator::Site site = emulator::here()) {
  emulator::mma(c, a, b0, b1, site);
}

EMULATOR_INLINE void load_matrices(u32 (&matrices)[4], const void* row, emulator::Site site = emulator::here()) {
  emulator::load_matrices(matrices, row, false, site);
}

EMULATOR_INLINE void load_matrices_transposed(u32 (&matrices)[4], const void* row,
                                              emulator::Site site = emulator::here()) {
  emulator::load_matrices(matrices, row, true, site);
}

EMULATOR_INLINE u32 transpose_matrix(u32 matrix, emulator::Site site = emulator::here()) {
  emulator::transpose_matrix(&matrix, site);
  return matrix;
}

inline void copy_async(void* shared, const void* global, emulator::Site site = emulator::here()) {
  emulator::copy_async(shared, global, true, site);
}

inline void copy_async_or_zero(void* shared, const void* global, bool valid, emulator::Site site = emulator::here()) {
  emulator::copy_async(shared, global, valid, site);
}

template <int PENDING>
inline void wait_copies() {
  emulator::wait_copies(PENDING);
}

inline void prefetch_to_l2(const void*) {}

inline void release_next_kernel() {}
