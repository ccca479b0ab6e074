// GEMM epilogues. A thread gets rows g and g + 8 of one strip for one token, and a strip's eight threads are
// neighbours.
//
// The RMS norm between two GEMMs is fused into both. AddResidual writes the residual stream times the norm's factor,
// and each strip's sum of squares. The next GEMM adds those up and divides its results by the RMS (APPLIES_NORM).
#pragma once

struct Outputs {
  void* values;
  int stride;
  const float* factor;  // for AddResidual, and the biases for Biased
  // For AddResidual:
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

// `prepare` loads what `finish` needs besides the accumulators, so that those loads can be issued early.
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

// Skips the fused norm. Its input is not the residual stream, and may have too many squares for the registers.
struct StoreFp32NoNorm : StoreFp32 {
  static constexpr bool APPLIES_NORM = false;
};

// What residual/add_branch.cu will add to the residual stream. Unlike logits, it may come from quantised activations.
struct StoreBranch : StoreFp32NoNorm {};

// Needs paired strips: gate rows on top, up rows below.
template <class Activation>
struct StoreGated : Store {
  __device__ static void finish(const Outputs& outputs, OutputCoord coord, Prepared, const float (&sums)[SIDES]) {
    if (coord.valid) {
      bf16* row = static_cast<bf16*>(outputs.values) + u64(coord.token) * outputs.stride;
      row[coord.strip * SIDE_ROWS + coord.g] = to_bf16(Activation::join(sums[0], sums[1]));
    }
  }
};

using StoreSwiglu = StoreGated<Silu>;

// Adds a bias to each row before a store.
template <class Unbiased>
struct Biased : Store {
  using Prepared = float2;

  __device__ static Prepared prepare(const Outputs& outputs, OutputCoord coord) {
    return coord.valid ? make_float2(outputs.factor[coord.row(0)], outputs.factor[coord.row(1)]) : float2{};
  }

  __device__ static void finish(const Outputs& outputs, OutputCoord coord, Prepared bias, const float (&sums)[SIDES]) {
    Unbiased::finish(outputs, coord, {}, {sums[0] + bias.x, sums[1] + bias.y});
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

  __device__ static void finish(const Outputs& outputs, OutputCoord coord, Prepared old, const float (&sums)[SIDES]) {
    const u64 row_start = u64(coord.token) * outputs.stride;
    float squares = 0.0f;
#pragma unroll
    for (int side = 0; side < SIDES; ++side) {
      const float value = old.residual[side] + sums[side];
      squares = fmaf(value, value, squares);
      if (coord.valid) {
        static_cast<float*>(outputs.values)[row_start + coord.row(side)] = value;
        outputs.normed[row_start + coord.row(side)] = to_bf16(value * old.factor[side]);
      }
    }
    squares = warp_sum<SIDE_ROWS>(squares);
    if (coord.valid && coord.g == 0) {
      outputs.squares[row_start / TILE_ROWS + coord.strip] = squares;
    }
  }
};
