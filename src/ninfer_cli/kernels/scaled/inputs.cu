// Converts activations to the operands of a scaled GEMM, with a scale for each token.
//
// Parameters: WIDTH, Codec.
// Grid: (tokens). A row stays in registers while its largest value is found. It is padded to whole tiles.

#include "common/hadamard.cuh"
#include "scaled/codecs.cuh"

constexpr int STRIDE = ceil_div(WIDTH, TILE_COLUMNS) * TILE_COLUMNS;
constexpr int ITERS = ceil_div(STRIDE, THREADS * VECTOR);

using WarpMaxima = u32[THREADS / WARP];
static_assert(sizeof(WarpMaxima) <= SHARED_BYTES);

extern "C" __global__ void __launch_bounds__(THREADS)
    scaled_inputs(const bf16* input, int input_stride, const bf16* factors, Codec::Code* codes, float* scales) {
  pdl_launch_dependents();
  pdl_wait();
  const u64 token = blockIdx.x;
  Vector values[ITERS];
#pragma unroll
  for (int i = 0; i < ITERS; ++i) {
    const int column = (i * THREADS + threadIdx.x) * VECTOR;
    values[i] = column < WIDTH ? Vector::load(input + token * input_stride + column) : Vector{};
  }
  AbsMax largest = {};
#pragma unroll
  for (int i = 0; i < ITERS; ++i) {
    if constexpr (Codec::SMOOTHED) {
      const int column = min((i * THREADS + int(threadIdx.x)) * VECTOR, STRIDE - VECTOR);
      const Vector inverses = Vector::load(factors + column).map([](float x) { return fast_reciprocal(x); });
      values[i] = hadamard<TILE_COLUMNS>(values[i] * inverses);
    }
    largest.include(values[i]);
  }
  const float scale = Codec::scale(AbsMax{block_reduce(largest.bits, shared_memory<WarpMaxima>(), Max{})}.value());
#pragma unroll
  for (int i = 0; i < ITERS; ++i) {
    const int column = (i * THREADS + threadIdx.x) * VECTOR;
    if (column < STRIDE) {
      Codec::store(codes + token * STRIDE + column, values[i] * fast_reciprocal(scale));
    }
  }
  if (threadIdx.x == 0) {
    scales[token] = scale;
  }
}
