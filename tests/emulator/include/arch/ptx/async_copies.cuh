// The host twin of kernels/arch/ptx/async_copies.cuh, which says what each function does.
#pragma once

#include "builtins.h"

using emulator::commit_copies;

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
