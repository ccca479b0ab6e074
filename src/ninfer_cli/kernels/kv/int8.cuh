// Codes within ±127, and an fp16 scale for each group of 64. A byte is its code plus 128.
// These are too fine for the arithmetic of packed.cuh, so a value is worked out in fp32 and rounded once.
//
// Here a piece of 16 values is a *run*, and a unit a *twin*: the bytes of values i and i + 8.
#pragma once

#include "plane.cuh"

namespace kv {

struct Int8 : Plane<8, 64, HalfScale> {
  static constexpr int GROUP_SIZE = 64;
  static constexpr int RUN = PIECE_SIZE;
  static constexpr int RUNS = PIECES;
  static constexpr int GROUP_RUNS = GROUP_SIZE / RUN;
  static constexpr float MAX_CODE = 127.0f;
  static constexpr int CODE_OFFSET = 128;

  // Turns bytes into values with no conversion instruction: as byte 1 of the float BASE, a byte adds its own value.
  // The product of BASE + CODE_OFFSET and an fp16 is exact in fp32, so one fma gives exactly code * scale.
  struct Scale {
    static constexpr float BASE = 32768.0f;
    float factor;

    __device__ float decode(u32 word, int byte) const {
      constexpr u32 BASE_AROUND_BYTE = 0x7604;
      const u32 shifted = __byte_perm(word, __float_as_uint(BASE), BASE_AROUND_BYTE | byte << 4);
      return fmaf(__uint_as_float(shifted), factor, -(BASE + CODE_OFFSET) * factor);
    }
  };

  __device__ static void append(Stored& stored, int token, const Vector& x) {
    const float largest = abs_max<GROUP_SIZE>(x);
    const HalfScale scale = HalfScale::nearest(largest / MAX_CODE, largest);
    u32 fields[VECTOR];
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      fields[i] = u32(nearest_code(x.at[i], scale.value(), MAX_CODE) + CODE_OFFSET) << lane_index() % FIELDS * 8;
    }
    store(stored, token, fields, scale);
  }

  // Register 2r + h of a load is run r of the lane's key in fragment h.
  template <int FRAGMENTS, int BLOCK_N>
  __device__ static void mma_qk(float (&scores)[FRAGMENTS][4], const PaddedRow<HEAD_SIZE>* queries,
                                const Tile<BLOCK_N>& tile, int first, int valid) {
    const int key = first + lane_index() / QUAD;
#pragma unroll
    for (int group_run = 0; group_run < RUNS; group_run += GROUP_RUNS) {
      const Scale scales[2] = {scale_of(tile, key, group_run, valid),
                               scale_of(tile, key + MMA_N, group_run, valid)};
#pragma unroll
      for (int run = group_run; run < group_run + GROUP_RUNS; run += 2) {
        u32 words[4];
        load_a_fragment(words, tile.units + first, run * VECTOR);
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          u32 query[4];
          load_a_fragment(query, queries, (run + r) * RUN);
#pragma unroll
          for (int h = 0; h < 2; ++h) {
            const u32 word = words[2 * r + h];
            mma(scores[h], query, pair(word, 0, scales[h], scales[h]), pair(word, 1, scales[h], scales[h]));
          }
        }
      }
    }
  }

  // Register 2r + h of a load is a twin of run r, for tokens 8h + 2c and 8h + 2c + 1 in lane 4g + c.
  template <int FRAGMENTS, int BLOCK_N>
  __device__ static void mma_pv(float (&outputs)[FRAGMENTS][4], const u32 (&probs)[4], const Tile<BLOCK_N>& tile,
                                int first, int valid) {
    const int lane = lane_index();
#pragma unroll
    for (int group_run = 0; group_run < RUNS; group_run += GROUP_RUNS) {
      Scale scales[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        scales[i] = scale_of(tile, first + i / 2 * MMA_N + lane % QUAD * 2 + i % 2, group_run, valid);
      }
#pragma unroll
      for (int run = group_run; run < group_run + GROUP_RUNS; run += 2) {
        u32 words[4];
        ldmatrix_x4_trans(words, &tile.units[first + lane % 16][(run + lane / 16) * VECTOR]);
#pragma unroll
        for (int r = 0; r < 2; ++r) {
#pragma unroll
          for (int side = 0; side < 2; ++side) {
            const u32 early = pair(words[2 * r], side, scales[0], scales[1]);
            const u32 late = pair(words[2 * r + 1], side, scales[2], scales[3]);
            mma(outputs[2 * (run + r) + side], probs, early, late);
          }
        }
      }
    }
  }

  // A thread takes part of a row: a whole group, or less if that would leave threads idle. Neighbouring threads
  // take neighbouring rows, whose padding keeps them in different banks.
  template <int BLOCK_N>
  __device__ static void dequantise(PaddedRow<HEAD_SIZE> (&operands)[BLOCK_N], const Tile<BLOCK_N>& tile, int valid) {
    constexpr int THREAD_RUNS = BLOCK_N * RUNS / THREADS;
    constexpr int TASK_RUNS = THREAD_RUNS >= GROUP_RUNS ? GROUP_RUNS : THREAD_RUNS >= 2 ? 2 : 1;
    constexpr int TASKS = BLOCK_N * RUNS / TASK_RUNS;
#pragma unroll 1
    for (u32 task = threadIdx.x; task < TASKS; task += THREADS) {
      const int row = task % BLOCK_N;
      const int first_run = task / BLOCK_N * TASK_RUNS;
      const Scale scale = scale_of(tile, row, first_run, valid);
      uint4 runs[TASK_RUNS];
#pragma unroll
      for (int i = 0; i < TASK_RUNS; ++i) {
        runs[i] = load_as<uint4>(&tile.units[row][(first_run + i) * VECTOR]);
      }
#pragma unroll
      for (int i = 0; i < 2 * TASK_RUNS; ++i) {
        const uint4& run = runs[i / 2];
        const uint4 pairs = make_uint4(pair(run.x, i % 2, scale, scale), pair(run.y, i % 2, scale, scale),
                                       pair(run.z, i % 2, scale, scale), pair(run.w, i % 2, scale, scale));
        store_as(&operands[row][first_run * RUN + i * VECTOR], pairs);
      }
    }
  }

 private:
  template <int BLOCK_N>
  __device__ static Scale scale_of(const Tile<BLOCK_N>& tile, int row, int run, int valid) {
    return {tile.scale(run / GROUP_RUNS, row, valid)};
  }

  // The operands from one side of each of a word's two twins.
  __device__ static u32 pair(u32 word, int side, Scale low, Scale high) {
    return pack_operands(low.decode(word, side), high.decode(word, side + 2));
  }
};

}  // namespace kv
