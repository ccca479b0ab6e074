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

  __device__ static void append(typename Layout::Stored& stored, int token, const Vector& x) {
    u32 fields[VECTOR];
    const auto scale = Quantiser::encode(fields, lane_index() % FIELDS, x);
    Layout::store(stored, token, fields, scale);
  }

  // Register 2p + h of a load is from piece p of key 8h + g. A key's four lanes divide the conversion of its scales.
  template <class Tile, class Visit>
  __device__ static void visit_keys(const Tile& tile, int first, Visit visit) {
    constexpr u32 HALF_TWICE[2] = {0x1010, 0x3232};
    const int key = first + lane_index() / QUAD;
    u32 own[ceil_div(GROUPS, QUAD)];
#pragma unroll
    for (int i = 0; i < ceil_div(GROUPS, QUAD); ++i) {
      const auto& scales = tile.scales[(i * QUAD + lane_index() % QUAD) % GROUPS];
      own[i] = scale_pair(scales[key].value(), scales[key + MMA_N].value());
    }
    u32 scales[GROUPS];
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
        const u32 keys[4] = {pairs[0][field], pairs[1][field], pairs[0][field + 1], pairs[1][field + 1]};
        visit(piece * PIECE_SIZE + field * VECTOR, keys);
      }
    }
  }

  // Register i of a load is unit g of a piece, for tokens 8i + 2c and 8i + 2c + 1. Lane 4i + c converts their scales,
  // and lane 16 + 4i + c those of a second group.
  template <class Tile>
  __device__ static void load_values(ValuePatch& patch, const Tile& tile, int first, int column, int valid) {
    constexpr int PAIRS = PATCH / 2;
    static_assert(PIECE_SIZE <= PATCH && 2 * Quantiser::GROUP_SIZE >= PATCH);
    const int lane = lane_index();
    const int group = u32(column + lane / PAIRS * PATCH / 2) / Quantiser::GROUP_SIZE;
    const int token = first + lane % PAIRS * 2;
    const u32 own = scale_pair(tile.scale(group, token, valid), tile.scale(group, token + 1, valid));
    u32 words[PATCH / PIECE_SIZE][4];
#pragma unroll
    for (int piece = 0; piece < PATCH / PIECE_SIZE; ++piece) {
      ldmatrix_x4_trans(words[piece], &tile.units[first + lane][u32(column) / FIELDS + piece * VECTOR]);
    }
#pragma unroll
    for (int i = 0; i < PATCH / VECTOR; ++i) {
      u32 scales[ceil_div(PATCH, Quantiser::GROUP_SIZE)];
#pragma unroll
      for (int j = 0; j < ceil_div(PATCH, Quantiser::GROUP_SIZE); ++j) {
        scales[j] = __shfl_sync(ALL_LANES, own, j * PAIRS + i * QUAD + lane % QUAD);
      }
#pragma unroll
      for (int piece = 0; piece < PATCH / PIECE_SIZE; ++piece) {
        decode(patch[i] + piece * FIELDS, words[piece][i], [&](int field) { return scales[group_of(piece, field)]; });
      }
    }
  }

  __device__ static void dequantise(operand* operands, const typename Layout::Stored& stored, int row, u32 piece) {
    constexpr int PIECE_GROUPS = ceil_div(FIELDS, GROUP_FIELDS);
    u32 scales[PIECE_GROUPS];
#pragma unroll
    for (int i = 0; i < PIECE_GROUPS; ++i) {
      const float scale = stored.scales[group_of(piece, 0) + i][row].value();
      scales[i] = scale_pair(scale, scale);
    }
    const uint4 units = load_as<uint4>(&stored.units[row][piece * VECTOR]);
    const u32 words[4] = {units.x, units.y, units.z, units.w};
    u32 pairs[4][FIELDS];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      decode(pairs[i], words[i], [&](int field) { return scales[field / GROUP_FIELDS]; });
    }
#pragma unroll
    for (int field = 0; field < FIELDS; ++field) {
      const uint4 vector = make_uint4(pairs[0][field], pairs[1][field], pairs[2][field], pairs[3][field]);
      store_as(operands + piece * PIECE_SIZE + field * VECTOR, vector);
    }
  }

 private:
  __device__ static constexpr int group_of(u32 piece, int field) {
    return (piece * FIELDS + field) / GROUP_FIELDS;
  }

  template <class Scales>
  __device__ static void decode(u32* pairs, u32 word, Scales scales_of) {
    u32 codes[FIELDS];
    Quantiser::decode(codes, word);
#pragma unroll
    for (int field = 0; field < FIELDS; ++field) {
      pairs[field] = fma_x2(codes[field], scales_of(field), 0);
    }
  }

  // On fp16, scales are clamped so that no value overflows. The comparison lets NaN through.
  __device__ static u32 scale_pair(float low, float high) {
    constexpr float LIMIT = 65000.0f / Quantiser::MAX_CODE;
    auto limited = [](float scale) { return !OPERANDS_ARE_BF16 && scale > LIMIT ? LIMIT : scale; };
    return pack_operands(limited(low), limited(high));
  }
};

}  // namespace kv
