// A plane whose codes become operands two at a time, and are then multiplied by a pair of scales.
// Rounding a scale to an operand costs little beside the error of such coarse codes. A Quantiser has:
//
//   BITS, GROUP_SIZE, Scale, MAX_CODE
//   encode(fields, field, x)    a lane's eight codes, each shifted to that field of a unit; returns their scale
//   decode(pairs, word)         for each field, the codes of a register's two units, exactly, as a pair of operands
//
// Any bits must decode to finite numbers.
#pragma once

#include "plane.cuh"

namespace kv {

template <class Quantiser>
struct Packed : Plane<Quantiser::BITS, Quantiser::GROUP_SIZE, typename Quantiser::Scale> {
  using Layout = Plane<Quantiser::BITS, Quantiser::GROUP_SIZE, typename Quantiser::Scale>;
  using Layout::FIELDS;
  using Layout::GROUPS;
  using Layout::PIECE_SIZE;
  using Layout::PIECES;
  static constexpr int GROUP_FIELDS = Quantiser::GROUP_SIZE / VECTOR;
  static constexpr int LANE_GROUPS = ceil_div(GROUPS, QUAD);  // four lanes divide the scales that they all need

  __device__ static void append(typename Layout::Stored& stored, int token, const Vector& x) {
    u32 fields[VECTOR];
    const auto scale = Quantiser::encode(fields, lane_index() % FIELDS, x);
    Layout::store(stored, token, fields, scale);
  }

  // Register 2p + h of a load is from piece p of the lane's key in fragment h.
  template <class Tile>
  __device__ static void mma_qk(float (&scores)[2][4], const PaddedRow<HEAD_SIZE>* queries, const Tile& tile, int first,
                                int valid) {
    constexpr u32 HALF_TWICE[2] = {0x1010, 0x3232};
    const int lane = lane_index();
    u32 scales[GROUPS];
    const int key = first + lane / QUAD;
    u32 own[LANE_GROUPS];
    load_scales(own, tile, lane % QUAD, key, key + MMA_N, valid);
#pragma unroll
    for (int group = 0; group < GROUPS; ++group) {
      scales[group] = __shfl_sync(ALL_LANES, own[group / QUAD], group % QUAD, QUAD);
    }
    u32 words[4];
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece) {
      if (piece % 2 == 0) {
        load_a_fragment(words, tile.units + first, piece * VECTOR);
      }
      u32 pairs[2][FIELDS];
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        decode(pairs[h], words[piece % 2 * 2 + h], [&](int field) {
          return __byte_perm(scales[group_of(piece, field)], 0, HALF_TWICE[h]);
        });
      }
#pragma unroll
      for (int field = 0; field < FIELDS; field += 2) {
        u32 query[4];
        load_a_fragment(query, queries, piece * PIECE_SIZE + field * VECTOR);
        mma(scores[0], query, pairs[0][field], pairs[0][field + 1]);
        mma(scores[1], query, pairs[1][field], pairs[1][field + 1]);
      }
    }
  }

  // Register 2p + h of a load is unit g of piece p, for tokens 8h + 2c and 8h + 2c + 1 in lane 4g + c.
  // Those tokens' scales are loaded by the lanes 4(4h + i) + c.
  template <class Tile>
  __device__ static void mma_pv(float (&outputs)[HEAD_SIZE / MMA_N][4], const u32 (&probs)[4], const Tile& tile,
                                int first, int valid) {
    const int lane = lane_index();
    const int token = first + lane / 16 * MMA_N + lane % QUAD * 2;
    u32 own[LANE_GROUPS];
    load_scales(own, tile, lane / QUAD % QUAD, token, token + 1, valid);
    u32 scales[2][GROUPS];
#pragma unroll
    for (int i = 0; i < 2 * GROUPS; ++i) {
      const int h = i % 2;
      const int group = i / 2;
      scales[h][group] = __shfl_sync(ALL_LANES, own[group / QUAD], (h * QUAD + group % QUAD) * QUAD + lane % QUAD);
    }
    u32 words[4];
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece) {
      if (piece % 2 == 0) {
        ldmatrix_x4_trans(words, &tile.units[first + lane % 16][(piece + lane / 16) * VECTOR]);
      }
      u32 pairs[2][FIELDS];
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        decode(pairs[h], words[piece % 2 * 2 + h], [&](int field) { return scales[h][group_of(piece, field)]; });
      }
#pragma unroll
      for (int field = 0; field < FIELDS; ++field) {
        mma(outputs[piece * FIELDS + field], probs, pairs[0][field], pairs[1][field]);
      }
    }
  }

  // A thread takes a piece. Neighbouring threads take neighbouring rows, whose padding keeps them in different banks.
  template <int BLOCK_N, class Tile>
  __device__ static void dequantise(PaddedRow<HEAD_SIZE> (&operands)[BLOCK_N], const Tile& tile, int valid) {
    constexpr int PIECE_GROUPS = ceil_div(FIELDS, GROUP_FIELDS);
#pragma unroll 1
    for (u32 task = threadIdx.x; task < BLOCK_N * PIECES; task += THREADS) {
      const int row = task % BLOCK_N;
      const int piece = task / BLOCK_N;
      u32 scales[PIECE_GROUPS];
#pragma unroll
      for (int i = 0; i < PIECE_GROUPS; ++i) {
        scales[i] = scale_pair(tile, group_of(piece, 0) + i, row, row, valid);
      }
      const uint4 units = load_as<uint4>(&tile.units[row][piece * VECTOR]);
      const u32 words[4] = {units.x, units.y, units.z, units.w};
      u32 pairs[4][FIELDS];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        decode(pairs[i], words[i], [&](int field) { return scales[field / GROUP_FIELDS]; });
      }
#pragma unroll
      for (int field = 0; field < FIELDS; ++field) {
        const uint4 vector = make_uint4(pairs[0][field], pairs[1][field], pairs[2][field], pairs[3][field]);
        store_as(&operands[row][piece * PIECE_SIZE + field * VECTOR], vector);
      }
    }
  }

 private:
  __device__ static constexpr int group_of(int piece, int field) {
    return (piece * FIELDS + field) / GROUP_FIELDS;
  }

  template <class Scales>
  __device__ static void decode(u32 (&pairs)[FIELDS], u32 word, Scales scales_of) {
    Quantiser::decode(pairs, word);
#pragma unroll
    for (int field = 0; field < FIELDS; ++field) {
      pairs[field] = fma_x2(pairs[field], scales_of(field), 0);
    }
  }

  // Packs two rows' scales. On fp16 they are clamped so that no value overflows; the comparison lets NaN through.
  template <class Tile>
  __device__ static u32 scale_pair(const Tile& tile, int group, int low_row, int high_row, int valid) {
    auto limited = [&](int row) {
      constexpr float LIMIT = 65000.0f / Quantiser::MAX_CODE;
      const float scale = tile.scale(group, row, valid);
      return !OPERANDS_ARE_BF16 && scale > LIMIT ? LIMIT : scale;
    };
    return pack_operands(limited(low_row), limited(high_row));
  }

  // Loads the scales of every fourth group.
  template <class Tile>
  __device__ static void load_scales(u32 (&own)[LANE_GROUPS], const Tile& tile, int first_group, int low_row,
                                     int high_row, int valid) {
#pragma unroll
    for (int i = 0; i < LANE_GROUPS; ++i) {
      own[i] = scale_pair(tile, (i * QUAD + first_group) % GROUPS, low_row, high_row, valid);
    }
  }
};

}  // namespace kv
