// Ampere's reduction across a warp in one instruction.
#pragma once

__device__ inline u32 largest_in_warp(u32 value) {
  return __reduce_max_sync(ALL_LANES, value);
}
