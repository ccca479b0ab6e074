// The product of a weight tile (formats/tile.cuh) and eight tokens, on a tier whose mma takes the tile as it is.
#pragma once

struct TileMma {
  float sums[4] = {};

  // Every pair of a decoded tile goes through this once. The whole warp takes part.
  __device__ static u32 arrange(u32 pair) {
    return pair;
  }

  // 4g + c, if this lane is to give `add` run c of token g.
  __device__ static u32 input_lane() {
    return threadIdx.x % WARP;
  }

  // Adds the product of half a tile, whose eight arranged pairs are those of the two sides in turn.
  __device__ void add(const u32* pairs, uint4 run) {
    mma(sums, {pairs[0], pairs[1], pairs[2], pairs[3]}, run.x, run.y);
    mma(sums, {pairs[4], pairs[5], pairs[6], pairs[7]}, run.z, run.w);
  }

  // Gives all that was added, as a C fragment.
  __device__ void total(float (&c)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      c[i] = sums[i];
    }
  }
};
