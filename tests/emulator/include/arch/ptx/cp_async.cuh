// The host twin of kernels/arch/ptx/cp_async.cuh, which says what each function does.
#pragma once

#include "builtins.h"

using emulator::cp_async_commit;

inline void cp_async(void* shared, const void* global, emulator::Site site = emulator::here()) {
  emulator::cp_async(shared, global, true, site);
}

inline void cp_async_zfill(void* shared, const void* global, bool valid, emulator::Site site = emulator::here()) {
  emulator::cp_async(shared, global, valid, site);
}

template <int PENDING>
inline void cp_async_wait() {
  emulator::cp_async_wait(PENDING);
}
