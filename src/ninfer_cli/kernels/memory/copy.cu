// Copies byte ranges that lie anywhere in device memory or in pinned host memory.
//
// Grid: (ranges, blocks that share a range). Addresses and sizes are multiples of 16, and no target overlaps a source.

struct Range {
  const uint4* source;
  uint4* target;
  u64 bytes;
};

constexpr int LOADS = 4;  // in flight for each thread, since each may have to cross the PCIe bus

extern "C" __global__ void __launch_bounds__(THREADS) memory_copy(const Range* ranges) {
  pdl_wait();
  const Range range = ranges[blockIdx.x];
  const u64 count = range.bytes / sizeof(uint4);
  for (u64 first = blockIdx.y * LOADS * THREADS + threadIdx.x; first < count; first += gridDim.y * LOADS * THREADS) {
    uint4 values[LOADS] = {};
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      if (first + i * THREADS < count) {
        values[i] = range.source[first + i * THREADS];
      }
    }
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      if (first + i * THREADS < count) {
        range.target[first + i * THREADS] = values[i];
      }
    }
  }
}
