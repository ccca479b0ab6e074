// The copies of ptx/async_copies.cuh as loads and stores, which leave nothing to commit or to wait for.
#pragma once

#include "arch/ptx/global_load.cuh"

__device__ inline void copy_async_or_zero(void* shared, const void* global, bool valid) {
  *static_cast<uint4*>(shared) = load_global_or_zero(global, valid);
}

__device__ inline void copy_async(void* shared, const void* global) {
  copy_async_or_zero(shared, global, true);
}

__device__ inline void commit_copies() {}

template <int PENDING>
__device__ inline void wait_copies() {}
