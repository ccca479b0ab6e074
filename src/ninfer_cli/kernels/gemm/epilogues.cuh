// What gemm/mma.cu does with its sums. A thread gets rows g and g + 8 of one strip for one token, and the eight threads
// of a strip are neighbours.
//
// The norm between two projections has no kernel of its own. AddResidual writes the stream times the norm's factor,
// and the sum of squares of each strip. The next projection adds those up and divides its results by their root mean.
#pragma once

struct Outputs {
  void* values;
  int stride;
  // For AddResidual:
  const float* factor;
  bf16* normed;
  float* squares;
};

struct OutputCoord {
  int token;
  int strip;
  int g;
  bool valid;

  __device__ int row(int side) const {
    return strip * TILE_ROWS + side * SIDE_ROWS + g;
  }
};

// `prepare` loads what `finish` needs besides the sums, so that it can be asked for long before.
struct Store {
  static constexpr bool APPLIES_NORM = true;

  struct Prepared {};

  __device__ static Prepared prepare(const Outputs&, OutputCoord) {
    return {};
  }
};

struct StoreBf16 : Store {
  __device__ static void finish(const Outputs& outputs, OutputCoord coord, Prepared, const float (&sums)[SIDES]) {
    if (coord.valid) {
      bf16* row = static_cast<bf16*>(outputs.values) + u64(coord.token) * outputs.stride;
      row[coord.row(0)] = to_bf16(sums[0]);
      row[coord.row(1)] = to_bf16(sums[1]);
    }
  }
};

struct StoreFp32 : Store {
  __device__ static void finish(const Outputs& outputs, OutputCoord coord, Prepared, const float (&sums)[SIDES]) {
    if (coord.valid) {
      float* row = static_cast<float*>(outputs.values) + u64(coord.token) * outputs.stride;
      row[coord.row(0)] = sums[0];
      row[coord.row(1)] = sums[1];
    }
  }
};

// For an input that is not the stream, and may be too wide for its squares to fit in registers.
struct StoreFp32NoNorm : StoreFp32 {
  static constexpr bool APPLIES_NORM = false;
};

// For paired strips: gate on top, up below.
struct StoreSwiglu : Store {
  __device__ static void finish(const Outputs& outputs, OutputCoord coord, Prepared, const float (&sums)[SIDES]) {
    if (coord.valid) {
      bf16* row = static_cast<bf16*>(outputs.values) + u64(coord.token) * outputs.stride;
      row[coord.strip * SIDE_ROWS + coord.g] = to_bf16(silu(sums[0]) * sums[1]);
    }
  }
};

struct AddResidual {
  static constexpr bool APPLIES_NORM = false;

  struct Prepared {
    float residual[SIDES];
    float factor[SIDES];
  };

  __device__ static Prepared prepare(const Outputs& outputs, OutputCoord coord) {
    if (!coord.valid) {
      return {};
    }
    const float* row = static_cast<const float*>(outputs.values) + u64(coord.token) * outputs.stride;
    return {{row[coord.row(0)], row[coord.row(1)]}, {outputs.factor[coord.row(0)], outputs.factor[coord.row(1)]}};
  }

  __device__ static void finish(const Outputs& outputs, OutputCoord coord, Prepared before, const float (&sums)[SIDES]) {
    const u64 row_start = u64(coord.token) * outputs.stride;
    float squares = 0.0f;
#pragma unroll
    for (int side = 0; side < SIDES; ++side) {
      const float value = before.residual[side] + sums[side];
      squares = fmaf(value, value, squares);
      if (coord.valid) {
        static_cast<float*>(outputs.values)[row_start + coord.row(side)] = value;
        outputs.normed[row_start + coord.row(side)] = to_bf16(value * before.factor[side]);
      }
    }
    squares = warp_sum<SIDE_ROWS>(squares);
    if (coord.valid && coord.g == 0) {
      outputs.squares[row_start / TILE_ROWS + coord.strip] = squares;
    }
  }
};
