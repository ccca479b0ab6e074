// bf16 weights, kept as operands. A tile is its four A fragments, each 16 bytes a lane.
#pragma once

#include "tile.cuh"

struct Bfloat {
  static constexpr int FRAGMENTS = LANE_PAIRS / 4;
  static constexpr int BYTES = FRAGMENTS * WARP * VECTOR_BYTES;
  static constexpr int HEADER_BYTES = 0;
  static constexpr int GROUPS = 1;

  __device__ static Tile decode(const u8*, const u8* bytes, int lane) {
    Tile tile = {{}, {{1.0f / GAIN, 1.0f / GAIN}, {1.0f / GAIN, 1.0f / GAIN}}};
#pragma unroll
    for (int i = 0; i < FRAGMENTS; ++i) {
      const uint4 fragment = load_as<uint4>(bytes + (i * WARP + lane) * VECTOR_BYTES);
      tile.pairs[4 * i] = fragment.x;
      tile.pairs[4 * i + 1] = fragment.y;
      tile.pairs[4 * i + 2] = fragment.z;
      tile.pairs[4 * i + 3] = fragment.w;
    }
    return tile;
  }

  template <int COLUMNS>
  __device__ static StoredRun read(const Planes& planes, int row, int column) {
    const uint4 run = Vector::load(reinterpret_cast<const bf16*>(planes.base) + u64(row) * COLUMNS + column).operands();
    return {{run.x, run.y, run.z, run.w}, 0};
  }

  __device__ static void write(u8* bytes, int lane, const StoredRun (&runs)[HALVES][SIDES]) {
#pragma unroll
    for (int i = 0; i < FRAGMENTS; ++i) {
      const u32* top = runs[i / 2][0].pairs + i % 2 * 2;
      const u32* bottom = runs[i / 2][1].pairs + i % 2 * 2;
      store_as(bytes + (i * WARP + lane) * VECTOR_BYTES, make_uint4(top[0], bottom[0], top[1], bottom[1]));
    }
  }
};
