// The part of CUDA C++ that kernels use. Standard headers are left out: they would cost more than the kernel.
#pragma once

#include "runtime.h"

#define __device__
#define __global__
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

#define threadIdx (static_cast<const emulator::Index&>(emulator::thread_index))
#define blockIdx (static_cast<const emulator::Index&>(emulator::block_index))
#define gridDim (static_cast<const emulator::Index&>(emulator::grid_size))

// For wrappers of calls that suspend: a resumed thread then jumps straight into the kernel (see fibre.cpp).
#define EMULATOR_INLINE inline __attribute__((always_inline))

#define EMULATOR_VECTORS(name, Element)                                       \
  struct alignas(2 * sizeof(Element)) name##2 {                               \
    Element x, y;                                                             \
  };                                                                          \
  struct alignas(4 * sizeof(Element)) name##4 {                               \
    Element x, y, z, w;                                                       \
  };                                                                          \
  inline name##2 make_##name##2(Element x, Element y) {                       \
    return {x, y};                                                            \
  }                                                                           \
  inline name##4 make_##name##4(Element x, Element y, Element z, Element w) { \
    return {x, y, z, w};                                                      \
  }

EMULATOR_VECTORS(int, int)
EMULATOR_VECTORS(uint, unsigned)
EMULATOR_VECTORS(float, float)

// Barriers and votes.

EMULATOR_INLINE void __syncthreads(emulator::Site site = emulator::here()) {
  emulator::sync_block(false, site);
}

EMULATOR_INLINE int __syncthreads_or(int predicate, emulator::Site site = emulator::here()) {
  emulator::sync_block(predicate != 0, site);
  return emulator::any_voted_in_block();
}

EMULATOR_INLINE void __syncwarp(u32 mask = ALL_LANES, emulator::Site site = emulator::here()) {
  emulator::sync_warp(mask, site);
}

EMULATOR_INLINE u32 __ballot_sync(u32 mask, int predicate, emulator::Site site = emulator::here()) {
  u32 vote = predicate != 0;
  emulator::ballot(mask, &vote, site);
  return vote;
}

EMULATOR_INLINE int __any_sync(u32 mask, int predicate, emulator::Site site = emulator::here()) {
  return __ballot_sync(mask, predicate, site) != 0;
}

EMULATOR_INLINE int __all_sync(u32 mask, int predicate, emulator::Site site = emulator::here()) {
  return __ballot_sync(mask, !predicate, site) == 0;
}

// Shuffles. `width` cuts the warp into segments, and a lane whose source lies beyond its own keeps its value.

namespace emulator {

inline int lane() {
  return thread_index.x % WARP;
}

template <class T>
EMULATOR_INLINE T value_of_lane(u32 mask, T value, int source_lane, Site site) {
  static_assert(sizeof(T) == sizeof(u32) || sizeof(T) == sizeof(u64), "shuffles move 32 or 64 bits");
  u64 bits = 0;
  __builtin_memcpy(&bits, &value, sizeof(T));
  shuffle(mask, &bits, source_lane, site);
  __builtin_memcpy(&value, &bits, sizeof(T));
  return value;
}

}  // namespace emulator

template <class T>
EMULATOR_INLINE T __shfl_sync(u32 mask, T value, int source, int width = WARP, emulator::Site site = emulator::here()) {
  const int segment = emulator::lane() & -width;
  return emulator::value_of_lane(mask, value, segment + (source & (width - 1)), site);
}

template <class T>
EMULATOR_INLINE T __shfl_xor_sync(u32 mask, T value, int flip, int width = WARP,
                                  emulator::Site site = emulator::here()) {
  const int lane = emulator::lane();
  const int source = lane ^ (flip & (WARP - 1));
  return emulator::value_of_lane(mask, value, source <= (lane | (width - 1)) ? source : lane, site);
}

template <class T>
EMULATOR_INLINE T __shfl_up_sync(u32 mask, T value, u32 delta, int width = WARP,
                                 emulator::Site site = emulator::here()) {
  const int lane = emulator::lane();
  const int source = lane - static_cast<int>(delta % WARP);
  return emulator::value_of_lane(mask, value, source >= (lane & -width) ? source : lane, site);
}

template <class T>
EMULATOR_INLINE T __shfl_down_sync(u32 mask, T value, u32 delta, int width = WARP,
                                   emulator::Site site = emulator::here()) {
  const int lane = emulator::lane();
  const int source = lane + static_cast<int>(delta % WARP);
  return emulator::value_of_lane(mask, value, source <= (lane | (width - 1)) ? source : lane, site);
}

// Memory. One thread runs at a time, so plain accesses are atomic and ordered.

inline void __threadfence() {}

template <class T>
inline T __ldcg(const T* address) {
  return *address;
}

#define EMULATOR_ATOMIC(name, T, update) \
  inline T name(T* address, T value) {   \
    const T old = *address;              \
    *address = (update);                 \
    return old;                          \
  }

#define EMULATOR_ATOMICS(T)                                \
  EMULATOR_ATOMIC(atomicAdd, T, old + value)               \
  EMULATOR_ATOMIC(atomicMax, T, old > value ? old : value) \
  EMULATOR_ATOMIC(atomicMin, T, old < value ? old : value) \
  EMULATOR_ATOMIC(atomicOr, T, old | value)

EMULATOR_ATOMICS(int)
EMULATOR_ATOMICS(u32)
EMULATOR_ATOMICS(u64)

// Bits.

inline u32 __float_as_uint(float value) {
  return __builtin_bit_cast(u32, value);
}

inline float __uint_as_float(u32 bits) {
  return __builtin_bit_cast(float, bits);
}

inline int __popc(u32 bits) {
  return __builtin_popcount(bits);
}

inline int __clz(int bits) {
  return bits == 0 ? 32 : __builtin_clz(bits);
}

inline int __ffs(int bits) {
  return __builtin_ffs(bits);
}

inline u32 __byte_perm(u32 low, u32 high, u32 selector) {
  return emulator::permute_bytes(low, high, selector);
}

inline u32 __funnelshift_r(u32 low, u32 high, u32 shift) {
  return static_cast<u32>((static_cast<u64>(high) << 32 | low) >> (shift % 32));
}

// Arithmetic.

extern "C" {
float copysignf(float, float) noexcept;
float exp2f(float) noexcept;
float erff(float) noexcept;
float expf(float) noexcept;
float tanhf(float) noexcept;
float fabsf(float) noexcept;
float floorf(float) noexcept;
float fmaf(float, float, float) noexcept;
float fmaxf(float, float) noexcept;
float fminf(float, float) noexcept;
float log1pf(float) noexcept;
float log2f(float) noexcept;
float logf(float) noexcept;
double rint(double) noexcept;
float rintf(float) noexcept;
void sincosf(float, float*, float*) noexcept;
float sqrtf(float) noexcept;
}

inline float rsqrtf(float x) {
  return 1.0f / sqrtf(x);
}

inline void sincospif(float x, float* sine, float* cosine) {
  emulator::sincospi(x, sine, cosine);
}

template <class T>
inline bool isfinite(T x) {
  return __builtin_isfinite(x);
}

// Mixed arguments take their common type, as with CUDA's overloads.
template <class A, class B>
inline auto min(A a, B b) {
  using Common = decltype(a + b);
  return Common(a) < Common(b) ? Common(a) : Common(b);
}

template <class A, class B>
inline auto max(A a, B b) {
  using Common = decltype(a + b);
  return Common(a) > Common(b) ? Common(a) : Common(b);
}

inline float min(float a, float b) {
  return fminf(a, b);
}

inline float max(float a, float b) {
  return fmaxf(a, b);
}
