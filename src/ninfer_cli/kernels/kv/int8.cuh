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

  // Register 2r + h of a load is run r of key 8h + g.
  template <int BLOCK_N, class Visit>
  __device__ static void visit_keys(const Tile<BLOCK_N>& tile, int first, Visit visit) {
    const int key = first + lane_index() / QUAD;
#pragma unroll
    for (int group = 0; group < GROUPS; ++group) {
      const Scale top = {tile.scales[group][key].value()};
      const Scale bottom = {tile.scales[group][key + MMA_N].value()};
#pragma unroll
      for (int run = group * GROUP_RUNS; run < (group + 1) * GROUP_RUNS; run += 2) {
        u32 words[4];
        load_a_fragment(words, tile.units + first, run * VECTOR);
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          const u32 keys[4] = {pair(words[2 * r], 0, top, top), pair(words[2 * r + 1], 0, bottom, bottom),
                               pair(words[2 * r], 1, top, top), pair(words[2 * r + 1], 1, bottom, bottom)};
          visit((run + r) * RUN, keys);
        }
      }
    }
  }

  // Register i of a load is twin g of a run, for tokens 8i + 2c and 8i + 2c + 1. Each lane converts one token's scale.
  template <int BLOCK_N>
  __device__ static void load_values(ValuePatch& patch, const Tile<BLOCK_N>& tile, int first, int column, int valid) {
    const int lane = lane_index();
    const float own = tile.scale(u32(column) / GROUP_SIZE, first + lane, valid);
    u32 words[PATCH / RUN][4];
#pragma unroll
    for (int run = 0; run < PATCH / RUN; ++run) {
      ldmatrix_x4_trans(words[run], &tile.units[first + lane][u32(column) / FIELDS + run * VECTOR]);
    }
#pragma unroll
    for (int i = 0; i < PATCH / VECTOR; ++i) {
      const int token = i * VECTOR + lane % QUAD * 2;
      const Scale early = {__shfl_sync(ALL_LANES, own, token)};
      const Scale late = {__shfl_sync(ALL_LANES, own, token + 1)};
#pragma unroll
      for (int j = 0; j < PATCH / VECTOR; ++j) {
        patch[i][j] = pair(words[j / FIELDS][i], j % FIELDS, early, late);
      }
    }
  }

  __device__ static void dequantise(operand* operands, const Stored& stored, int row, u32 run) {
    const Scale scale = {stored.scales[run / GROUP_RUNS][row].value()};
    const uint4 words = load_as<uint4>(&stored.units[row][run * VECTOR]);
#pragma unroll
    for (int side = 0; side < FIELDS; ++side) {
      const uint4 pairs = make_uint4(pair(words.x, side, scale, scale), pair(words.y, side, scale, scale),
                                     pair(words.z, side, scale, scale), pair(words.w, side, scale, scale));
      store_as(operands + run * RUN + side * VECTOR, pairs);
    }
  }

 private:
  // The operands from one side of each of a word's two twins.
  __device__ static u32 pair(u32 word, int side, Scale low, Scale high) {
    return pack_operands(low.decode(word, side), high.decode(word, side + 2));
  }
};

}  // namespace kv
