// Looks a pass's experts up in one layer's cache, and gives each miss the place of the least recently used expert that
// the pass does not need. Misses that are left over stay in the bank. Nothing is copied here.
//
// With `gemv`, a miss that one token chose is left to moe/up.cu and moe/down.cu, which read it from the host while
// other blocks multiply the hits. Any other miss is requested from moe/fetch.cu, so that it crosses the bus once.
//
// Parameters: those of moe/top_k.cuh.
// Grid: (1). Given `scores`, it first routes a token with each warp, in place of moe/route.cu.

#include "moe/cache.cuh"
#include "moe/top_k.cuh"

constexpr u64 KEPT = ~u64(0);

// All layers share these. A lookup is one expert that a pass needs, however many of its tokens chose it.
struct Counters {
  u64 clock;
  u64 lookups;
  u64 misses;
};

struct Shared {
  u64 eviction_keys[EXPERTS];  // lowest first; KEPT for an expert that is not cached or is needed
  int tokens[EXPERTS];
  int missed[EXPERTS];
  int lookups;
  int misses;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

__device__ inline int eviction_rank(const Shared& shared, int expert) {
  const u64 own = shared.eviction_keys[expert];
  int rank = 0;
#pragma unroll 16
  for (int other = 0; other < EXPERTS; ++other) {
    rank += shared.eviction_keys[other] < own;
  }
  return rank;
}

__device__ inline void swap_places(CacheEntry& evicted, CacheEntry& admitted) {
#pragma unroll
  for (int projection = 0; projection < PROJECTIONS; ++projection) {
    u8* const place = evicted.locations[projection].device;
    evicted.locations[projection].device = admitted.locations[projection].device;
    admitted.locations[projection].device = place;
  }
  evicted.cached = false;
  admitted.cached = true;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    moe_lookup(const float* scores, int tokens, Choices* choices, CacheEntry* entries, int gemv, Counters* counters,
               int counted, const RoutingTable* table) {
  pdl_launch_dependents();
  Shared& shared = shared_memory<Shared>();
  for (int expert = threadIdx.x; expert < EXPERTS; expert += THREADS) {  // entries are an earlier pass's data
    const CacheEntry& entry = entries[expert];
    shared.eviction_keys[expert] = entry.cached ? entry.last_used * EXPERTS + expert : KEPT;
    shared.tokens[expert] = 0;
  }
  if (threadIdx.x == 0) {
    shared.lookups = shared.misses = 0;
  }
  pdl_wait();
  const Counters before = *counters;
  if (scores && warp_index() < tokens) {
    Routing{scores, table}.choose(warp_index(), choices[warp_index()]);
  }
  __syncthreads();
  for (int pair = threadIdx.x; pair < tokens * TOP_K; pair += THREADS) {
    atomicAdd(&shared.tokens[choices[pair / TOP_K][pair % TOP_K].expert], 1);
  }
  __syncthreads();

  for (int expert = threadIdx.x; expert < EXPERTS; expert += THREADS) {
    const bool missed = shared.tokens[expert] > 0 && shared.eviction_keys[expert] == KEPT;
    entries[expert].requested = missed && !(gemv && shared.tokens[expert] == 1);
    if (missed) {
      shared.missed[atomicAdd(&shared.misses, 1)] = expert;
    } else if (shared.tokens[expert] > 0) {
      shared.eviction_keys[expert] = KEPT;
      for (Location& location : entries[expert].locations) {
        location.source = location.device;
      }
    }
    if (shared.tokens[expert] > 0) {
      entries[expert].last_used = before.clock + 1;
      atomicAdd(&shared.lookups, 1);
    }
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    *counters = {before.clock + 1, before.lookups + counted * shared.lookups, before.misses + counted * shared.misses};
  }
  if (shared.misses == 0) {
    return;
  }

  for (int expert = threadIdx.x; expert < EXPERTS; expert += THREADS) {
    const int rank = shared.eviction_keys[expert] == KEPT ? EXPERTS : eviction_rank(shared, expert);
    if (rank < shared.misses) {
      swap_places(entries[expert], entries[shared.missed[rank]]);
    }
  }
  __syncthreads();
  for (int miss = threadIdx.x; miss < shared.misses; miss += THREADS) {
    CacheEntry& entry = entries[shared.missed[miss]];
#pragma unroll
    for (int projection = 0; projection < PROJECTIONS; ++projection) {
      Location& location = entry.locations[projection];
      location.source = entry.requested ? location.device : entry.host[projection];
    }
  }
}
