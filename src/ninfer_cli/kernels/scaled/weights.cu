// Converts strips of a matrix to the row-major operands of a scaled GEMM, with a scale for each row.
//
// Parameters: Weights, Codec.
// Grid: (strips). A block decodes its strip twice: to find the rows' largest values, and then to encode them.

#include "common/hadamard.cuh"
#include "scaled/codecs.cuh"

constexpr int WARPS = THREADS / WARP;
constexpr int UNROLLED_TILES = Codec::SMOOTHED ? 1 : 2;  // the transform leaves no registers for a second
constexpr int STRIDE = Weights::STRIP_TILES * TILE_COLUMNS;

struct Shared {
  u32 largest[WARPS][TILE_ROWS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// A lane has a run of each half of a tile's row, so the transform's butterfly between the halves needs no shuffle.
__device__ inline void smooth_and_rotate(Vector& left, Vector& right, const bf16* factors) {
  constexpr float HALVES_GAIN = 0.70710678f;  // 1 / sqrt(HALVES)
  const Vector first = left * (Vector::load(factors) * HALVES_GAIN);
  const Vector second = right * (Vector::load(factors + HALF_COLUMNS) * HALVES_GAIN);
  left = hadamard<HALF_COLUMNS>(first + second);
  right = hadamard<HALF_COLUMNS>(first + second * -1.0f);
}

// Calls visit(side, column, values) for each of the lane's runs in the warp's tiles.
template <class Visit>
__device__ inline void for_runs(const u8* weights, int strip, const bf16* factors, Visit visit) {
  Weights::with_slice(weights, strip, [&](auto segment, MatrixSlice slice) {
    using Format = typename decltype(segment)::Format;
#pragma unroll UNROLLED_TILES
    for (int tile = warp_index(); tile < Weights::STRIP_TILES; tile += WARPS) {
      const Tile decoded = TileRange<Format>::decode(slice.bytes, tile, lane_index());
      const int column = tile * TILE_COLUMNS + lane_index() % ROW_LANES * VECTOR;
#pragma unroll
      for (int side = 0; side < SIDES; ++side) {
        Vector left = decoded.weights(0, side);
        Vector right = decoded.weights(1, side);
        if constexpr (Codec::SMOOTHED) {
          smooth_and_rotate(left, right, factors + column);
        }
        visit(side, column, left);
        visit(side, column + HALF_COLUMNS, right);
      }
    }
  });
}

extern "C" __global__ void __launch_bounds__(THREADS)
    scaled_weights(const u8* weights, int first_strip, const bf16* factors, Codec::Code* codes, float* row_scales) {
  pdl_launch_dependents();
  Shared& shared = shared_memory<Shared>();
  const int strip = first_strip + blockIdx.x;
  const int g = lane_index() / ROW_LANES;
  AbsMax largest[SIDES] = {};
  for_runs(weights, strip, factors, [&](int side, int, const Vector& values) { largest[side].include(values); });
#pragma unroll
  for (int side = 0; side < SIDES; ++side) {
    const u32 bits = warp_reduce<ROW_LANES>(largest[side].bits, Max{});
    if (lane_index() % ROW_LANES == 0) {
      shared.largest[warp_index()][side * SIDE_ROWS + g] = bits;
    }
  }
  __syncthreads();
  pdl_wait();

  const u64 row = blockIdx.x * TILE_ROWS + g;
  float inverses[SIDES];
#pragma unroll
  for (int side = 0; side < SIDES; ++side) {
    for (int warp = 0; warp < WARPS; ++warp) {
      largest[side].bits = max(largest[side].bits, shared.largest[warp][side * SIDE_ROWS + g]);
    }
    const float scale = Codec::scale(largest[side].value());
    inverses[side] = fast_reciprocal(scale);
    if (threadIdx.x == g * ROW_LANES) {
      row_scales[row + side * SIDE_ROWS] = scale;
    }
  }
  for_runs(weights, strip, factors, [&](int side, int column, const Vector& values) {
    Codec::store(codes + (row + side * SIDE_ROWS) * STRIDE + column, values * inverses[side]);
  });
}
