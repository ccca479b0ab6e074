// DFlash2's convolution of a token with the one before it, by weights that depend on the token.
//
// Parameters: WIDTH, GROUP (columns that share an addition to their weights), Input.
// Grid: (a span's tokens, spans).
//
// With bf16 as Input it is side 0: the result is the output. With float it is side 1: the result is added to the
// residual stream, and the output is the sum's norm.

#include "common/row_norm.cuh"

constexpr int SIDE = sizeof(Input) == sizeof(float);
constexpr int TAPS = 2;
static_assert(sizeof(WarpSums) <= SHARED_BYTES);

extern "C" __global__ void __launch_bounds__(THREADS)
    draft_convolve(const Input* inputs, const float* base, const bf16* additions, int additions_stride, float* residual,
                   const float* factor, float eps, bf16* output) {
  pdl_launch_dependents();
  pdl_wait();
  const u64 token = blockIdx.y * gridDim.x + blockIdx.x;
  BlockRow row = {};
  if constexpr (SIDE == 1) {
    row.load(residual + token * WIDTH);
  }
  row.each([&](Vector& sum, int column) {
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) {
      if (tap <= blockIdx.x) {
        const Vector input = Vector::load(inputs + (token - tap) * WIDTH + column);
        const Vector weights = Vector::load(base + (SIDE * TAPS + tap) * WIDTH + column);
        const bf16* own = additions + token * additions_stride + (SIDE * TAPS + tap) * (WIDTH / GROUP);
#pragma unroll
        for (int i = 0; i < VECTOR; ++i) {
          sum.at[i] = fmaf(weights.at[i] + to_float(own[u32(column + i) / GROUP]), input.at[i], sum.at[i]);
        }
      }
    }
  });
  if constexpr (SIDE == 1) {
    row.store(residual + token * WIDTH);
    row.normalise(factor, eps, shared_memory<WarpSums>());
  }
  row.store(output + token * WIDTH);
}
