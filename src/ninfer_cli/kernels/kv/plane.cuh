// The layout of a quantised plane (a page's keys, or its values), whatever its quantiser.
//
// A row is cut into *pieces* of eight 16-bit *units*. A unit has a *field* for each of 16 / BITS codes, and field j of
// unit u is column 8j + u of its piece. ldmatrix moves units as it moves operands, so field j of a register's two
// halves is one pair of an A fragment, for keys and for transposed values. Scales follow the rows, as [group][token].
//
// Besides a codec's readers, a plane has dequantise(operands, stored, row, piece), in which one thread decodes one
// piece into a row of operands.
#pragma once

#include "patch.cuh"
#include "rounding.cuh"

namespace kv {

template <int BITS, int GROUP_SIZE, class Scale>
struct Plane {
  static constexpr int FIELDS = 16 / BITS;
  static constexpr int UNITS = HEAD_SIZE / FIELDS;
  static constexpr int PIECES = UNITS / VECTOR;
  static constexpr int PIECE_SIZE = FIELDS * VECTOR;
  static constexpr int GROUPS = ceil_div(HEAD_SIZE, GROUP_SIZE);

  struct Stored {
    u16 units[PAGE_TOKENS][UNITS];
    Scale scales[GROUPS][PAGE_TOKENS];
  };

  template <int BLOCK_N>
  struct Tile {
    PaddedRow<UNITS> units[BLOCK_N];
    Scale scales[GROUPS][BLOCK_N];

    // Scales are copied many tokens at a time, so those of unwritten rows are zeroed here.
    __device__ float scale(int group, int row, int valid) const {
      const float stored = scales[group][row].value();
      return row < valid ? stored : 0.0f;
    }
  };

  // Permutes a query or a key into the order that the plane stores.
  __device__ static Vector arrange(const Vector& x) {
    return x;
  }

  // `fields` are the lane's codes, each shifted to its field. The lanes of a piece OR theirs together.
  __device__ static void store(Stored& stored, int token, const u32 (&fields)[VECTOR], Scale scale) {
    u32 words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      words[i] = warp_reduce<FIELDS>(fields[2 * i] | fields[2 * i + 1] << 16, [](u32 a, u32 b) { return a | b; });
    }
    const int column = lane_index() * VECTOR;
    if (column < HEAD_SIZE && column % PIECE_SIZE == 0) {
      store_as(&stored.units[token][column / FIELDS], make_uint4(words[0], words[1], words[2], words[3]));
    }
    if (column < HEAD_SIZE && column % GROUP_SIZE == 0) {
      stored.scales[column / GROUP_SIZE][token] = scale;
    }
  }

  template <int BLOCK_N>
  __device__ static void load_async(Tile<BLOCK_N>& tile, const Stored& stored, int first_token, int valid) {
    constexpr int COPY_SCALES = VECTOR_BYTES / sizeof(Scale);
    constexpr int GROUP_COPIES = BLOCK_N / COPY_SCALES;
    static_assert(HEAD_SIZE % GROUP_SIZE == 0 && GROUPS * GROUP_COPIES <= THREADS);
    const u16* first = stored.units[first_token];
    cp_async_rows(tile.units, valid, [&](int row) { return first + row * UNITS; });
    if (threadIdx.x < GROUPS * GROUP_COPIES) {
      const int group = threadIdx.x / GROUP_COPIES;
      const int row = threadIdx.x % GROUP_COPIES * COPY_SCALES;
      cp_async(&tile.scales[group][row], &stored.scales[group][first_token + row]);
    }
  }
};

}  // namespace kv
