// Ampere's reduction across a warp in one instruction.
#pragma once

__device__ inline u32 redux_max(u32 value) {
  return __reduce_max_sync(ALL_LANES, value);
}
