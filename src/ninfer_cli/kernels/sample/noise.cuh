// The random numbers of `Sampling` in ops/batch.py. Each depends only on a seed, a position and an id.
#pragma once

__device__ inline u64 splitmix64(u64 x) {
  x += 0x9e3779b97f4a7c15ull;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
  x = (x ^ x >> 27) * 0x94d049bb133111ebull;
  return x ^ x >> 31;
}

struct Noise {
  u64 state;

  __device__ Noise(u64 seed, int position) : state(splitmix64(splitmix64(seed) ^ position)) {}

  __device__ float uniform(u64 id) const {
    constexpr int BITS = 23;
    return (u32(splitmix64(state ^ id) >> (64 - BITS)) + 0.5f) / (1 << BITS);
  }

  __device__ float gumbel(u64 id) const {
    return -logf(-logf(uniform(id)));
  }
};
