// The copies of ptx/cp_async.cuh as loads and stores, which leave nothing to commit or to wait for.
#pragma once

#include "arch/ptx/global_load.cuh"

__device__ inline void cp_async_zfill(void* shared, const void* global, bool valid) {
  *static_cast<uint4*>(shared) = load_global_or_zero(global, valid);
}

__device__ inline void cp_async(void* shared, const void* global) {
  cp_async_zfill(shared, global, true);
}

__device__ inline void cp_async_commit() {}

template <int PENDING>
__device__ inline void cp_async_wait() {}
