// arch/tile_mma.cuh for Volta, in which every result of an m8n8k4 is used.
//
// Lane 16h + 4q + c takes part in MMA q, which multiplies run q of eight rows by run q of the eight tokens. So the four
// MMAs divide K, and `total` adds them up. Each has its rows and tokens in an order of its own, such that a lane keeps
// the same registers of its result whatever its q: MMAs 1 and 3 exchange rows that are 2 apart, and MMAs 2 and 3 tokens
// that are 4 apart.
#pragma once

struct TileMma {
  static constexpr u32 LOW_Q = 4, HIGH_Q = 8;  // the bits of q in a lane's index

  float sums[2][8] = {};  // of each side

  // Returns the index of this lane with its q and c exchanged.
  __device__ static u32 transposed_lane() {
    const u32 lane = volta::lane();
    return (lane & 16) | lane % 4 * 4 | lane / 4 % 4;
  }

  __device__ static u32 arrange(u32 pair) {
    return __shfl_sync(ALL_LANES, pair, transposed_lane() ^ (volta::lane() & LOW_Q) * 2);
  }

  __device__ static u32 input_lane() {
    return transposed_lane() ^ (volta::lane() & HIGH_Q) * 2;
  }

  __device__ void add(const u32* pairs, uint4 run) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      mma_m8n8k4_along_k(sums[side], make_uint2(pairs[side], pairs[2 + side]), make_uint2(run.x, run.y));
      mma_m8n8k4_along_k(sums[side], make_uint2(pairs[4 + side], pairs[6 + side]), make_uint2(run.z, run.w));
    }
  }

  // Every token's sum is (q0 + q2) + (q1 + q3), so it does not depend on the token's position. It ends in the lane
  // whose index has bits 3 to 0 of the fragment's lane in the order 1, 3, 0, 2.
  __device__ void total(float (&c)[4]) const {
    const u32 lane = volta::lane();
    const u32 holder = (lane & 16) | (lane & 2) << 2 | (lane & 8) >> 1 | (lane & 1) << 1 | (lane & 4) >> 2;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* own = sums[i / 2] + i % 2;
      const float kept = own[0] + __shfl_xor_sync(ALL_LANES, own[4], HIGH_Q);
      const float given = own[2] + __shfl_xor_sync(ALL_LANES, own[6], HIGH_Q);
      c[i] = __shfl_sync(ALL_LANES, kept + __shfl_xor_sync(ALL_LANES, given, LOW_Q), holder);
    }
  }
};
