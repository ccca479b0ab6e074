// redux.sync, a warp reduction in one instruction, from sm_80 on.
#pragma once

__device__ inline u32 redux_max(u32 value) {
  return __reduce_max_sync(ALL_LANES, value);
}
