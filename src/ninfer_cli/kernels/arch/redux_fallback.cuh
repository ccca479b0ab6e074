// arch/ptx/redux.cuh by shuffles, for cards without that instruction.
#pragma once

__device__ inline u32 redux_max(u32 value) {
#pragma unroll
  for (int distance = WARP / 2; distance > 0; distance /= 2) {
    const u32 other = __shfl_xor_sync(ALL_LANES, value, distance);
    value = other > value ? other : value;
  }
  return value;
}
