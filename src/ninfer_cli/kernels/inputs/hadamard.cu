// output = Had(signs * input) on each block of 1024 values, or with INVERSE its inverse, signs * Had(input).
//
// Parameters: Value (bf16 or float), INVERSE, CODE_BITS (if not 0, the output is also written as for inputs/int8.cu).
// Grid: (tokens, width / 1024).
//
// In a decode step only latency counts, so warps share nothing. Each loads all four quarters of the block, and adds
// them up with the signs that the Hadamard matrix has for its own quarter. The rest is a transform in the warp.

#include "inputs/int8.cuh"
#include "common/hadamard.cuh"

constexpr int BLOCK = 1024;
constexpr int QUARTER = WARP * VECTOR;
constexpr int QUARTERS = BLOCK / QUARTER;
constexpr float QUARTERS_GAIN = 0.5f;  // 1 / sqrt(QUARTERS)

static_assert(THREADS == QUARTERS * WARP);

// Without the second bound, the compiler saves registers by waiting for some loads before it asks for the rest.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    inputs_hadamard(const Value* input, int input_stride, const bf16* signs, Value* output, u8* bytes, int tile_m) {
  pdl_launch_dependents();
  const int first_column = blockIdx.y * BLOCK + lane_index() * VECTOR;
  const int own_column = first_column + warp_index() * QUARTER;
  Vector factors[QUARTERS];
#pragma unroll
  for (int quarter = 0; quarter < QUARTERS; ++quarter) {
    const float gain = __popc(quarter & warp_index()) % 2 ? -QUARTERS_GAIN : QUARTERS_GAIN;
    if constexpr (INVERSE) {
      factors[quarter] = Vector{}.map([&](float) { return gain; });
    } else {
      factors[quarter] = Vector::load(signs + first_column + quarter * QUARTER) * gain;
    }
  }
  pdl_wait();

  const Value* row = input + u64(blockIdx.x) * input_stride;
  Vector sum = {};
#pragma unroll
  for (int quarter = 0; quarter < QUARTERS; ++quarter) {
    const Vector values = Vector::load(row + first_column + quarter * QUARTER);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      sum.at[i] = fmaf(values.at[i], factors[quarter].at[i], sum.at[i]);
    }
  }
  Vector rotated = hadamard<QUARTER>(sum);
  if constexpr (INVERSE) {
    rotated = rotated * Vector::load(signs + own_column);
  }
  rotated.store(output + u64(blockIdx.x) * gridDim.y * BLOCK + own_column);
  if constexpr (CODE_BITS > 0) {
    const Int8Inputs codes = {bytes, tile_m, int(gridDim.y) * (BLOCK / TILE_COLUMNS)};
    codes.store<CODE_BITS>(blockIdx.x, own_column, rotated);
  }
}
