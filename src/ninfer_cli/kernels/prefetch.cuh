// Brings weights into L2 while the memory bus would otherwise rest.
#pragma once

constexpr int LINE_BYTES = 128;

// Runs of cache lines at even distances.
struct Lines {
  const u8* bytes;
  int runs;
  int run_lines;
  int run_stride;

  // The share of one of the `blocks` that do it together.
  __device__ void prefetch(int block, int blocks) const {
#pragma unroll 1
    for (int run = warp_index() * blocks + block; run < runs; run += THREADS / WARP * blocks) {
#pragma unroll 1
      for (int line = lane_index(); line < run_lines; line += WARP) {
        prefetch_to_l2(bytes + u64(run) * run_stride + line * LINE_BYTES);
      }
    }
  }
};
