// The expert cache: a layer's routed experts live in pinned host memory, and some of them also on the GPU.
//
// Every expert of a layer has a place on the GPU. A cached expert's is in the layer's own memory, and lasts. Any
// other's is in the *bank*, which all layers share, and holds the expert only during a layer that has fetched it.
// Admitting an expert swaps its place with that of the one it evicts, so the cache is always full.
#pragma once

constexpr int PROJECTIONS = 2;  // an expert's gate and up together, and its down

// Where one projection of an expert is. A GEMV reads `source`, and stores what it reads at `device` if that differs.
struct __align__(16) Location {
  const u8* source;
  u8* device;
};

// ops/cuda/offload/expert_cache.py makes a layer's entries, and only moe/lookup.cu changes them.
struct CacheEntry {
  Location locations[PROJECTIONS];
  const u8* host[PROJECTIONS];
  u64 last_used;
  int cached;
  int requested;  // whether the latest lookup left it to moe/fetch.cu
};

// A kernel takes one projection of a layer's experts as an array and its stride. The elements are the matrices
// themselves, or if CACHED the Location in each entry.
template <bool CACHED>
__device__ inline Location locate(const u8* experts, int stride, int expert) {
  const u8* element = experts + u64(expert) * stride;
  if constexpr (CACHED) {
    return load_as<Location>(element);
  } else {
    return {element, const_cast<u8*>(element)};
  }
}
