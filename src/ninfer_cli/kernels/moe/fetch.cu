// Copies some of a layer's experts from pinned host memory to their places on the GPU.
//
// Parameters: EXPERTS.
// Grid: (any). The blocks take chunks in turn. A projection whose size is given as 0 is not copied.

#include "moe/cache.cuh"

enum Selection { REQUESTED, UNCACHED, CACHED };

constexpr int LOADS = 4;  // in flight for each thread, to cover the latency of the bus
constexpr int CHUNK_VECTORS = LOADS * THREADS;
constexpr int MASKS = ceil_div(EXPERTS, WARP);

struct Shared {
  u32 selected[MASKS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

__device__ inline bool is_selected(const CacheEntry& entry, int selection) {
  return selection == REQUESTED ? entry.requested : entry.cached == (selection == CACHED);
}

// Copies this block's chunks of a matrix, from `chunk` on. Returns its first chunk of the next matrix.
__device__ inline int copy_chunks(const uint4* source, uint4* target, int vectors, int chunk) {
  const int chunks = ceil_div(vectors, CHUNK_VECTORS);
  for (; chunk < chunks; chunk += gridDim.x) {
    const int first = chunk * CHUNK_VECTORS + threadIdx.x;
    uint4 values[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      values[i] = load_global_or_zero(source + first + i * THREADS, first + i * THREADS < vectors);
    }
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      if (first + i * THREADS < vectors) {
        target[first + i * THREADS] = values[i];
      }
    }
  }
  return chunk - chunks;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    moe_fetch(const CacheEntry* entries, int selection, int up_bytes, int down_bytes) {
  pdl_launch_dependents();
  pdl_wait();
  Shared& shared = shared_memory<Shared>();
  for (int mask = warp_index(); mask < MASKS; mask += THREADS / WARP) {
    const int expert = mask * WARP + lane_index();
    const u32 selected = __ballot_sync(ALL_LANES, expert < EXPERTS && is_selected(entries[expert], selection));
    if (lane_index() == 0) {
      shared.selected[mask] = selected;
    }
  }
  __syncthreads();

  const int bytes[PROJECTIONS] = {up_bytes, down_bytes};
  int chunk = blockIdx.x;
  for (int mask = 0; mask < MASKS; ++mask) {
    for (u32 left = shared.selected[mask]; left; left &= left - 1) {
      const CacheEntry& entry = entries[mask * WARP + __ffs(left) - 1];
#pragma unroll
      for (int projection = 0; projection < PROJECTIONS; ++projection) {
        const uint4* source = reinterpret_cast<const uint4*>(entry.host[projection]);
        uint4* target = reinterpret_cast<uint4*>(entry.locations[projection].device);
        chunk = copy_chunks(source, target, bytes[projection] / VECTOR_BYTES, chunk);
      }
    }
  }
}
