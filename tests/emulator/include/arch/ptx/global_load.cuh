// The host twin of kernels/arch/ptx/global_load.cuh, which says what each function does.
#pragma once

#include "builtins.h"

inline uint4 load_global_or_zero(const void* global, bool valid) {
  return valid ? *static_cast<const uint4*>(global) : uint4{};
}
