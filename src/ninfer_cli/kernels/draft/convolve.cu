// DFlash2's convolution of a token with the one before it, by weights that depend on the token.
//
// Parameters: WIDTH, GROUP (columns that share an addition to their weights), Input.
// Grid: (a span's tokens, spans). A thread takes eight columns.
//
// With bf16 as Input it is side 0: the result is the output. With float it is side 1: the result is added to the
// residual stream, and the output is the sum's norm.

#include "common/row_norm.cuh"

constexpr int SIDE = sizeof(Input) == sizeof(float);
constexpr int TAPS = 2;
static_assert(ROUNDS == 1 && sizeof(WarpSums) <= SHARED_BYTES);

extern "C" __global__ void __launch_bounds__(THREADS)
    draft_convolve(const Input* inputs, const float* base, const bf16* additions, int additions_stride, float* residual,
                   const float* factor, float eps, bf16* output) {
  pdl_launch_dependents();
  const int column = min(int(threadIdx.x) * VECTOR, WIDTH - VECTOR);
  const bool owns = threadIdx.x * VECTOR < WIDTH;
  const u64 token = blockIdx.y * gridDim.x + blockIdx.x;
  Vector weights[TAPS];  // The constants load while the previous kernel runs.
#pragma unroll
  for (int tap = 0; tap < TAPS; ++tap) {
    weights[tap] = Vector::load(base + (SIDE * TAPS + tap) * WIDTH + column);
  }
  const Vector factors = SIDE == 1 ? Vector::load(factor + column) : Vector{};
  pdl_wait();

  Vector sum = SIDE == 1 && owns ? Vector::load(residual + token * WIDTH + column) : Vector{};
#pragma unroll
  for (int tap = 0; tap < TAPS; ++tap) {
    const Vector input = tap <= blockIdx.x ? Vector::load(inputs + (token - tap) * WIDTH + column) : Vector{};
    const bf16* own = additions + token * additions_stride + (SIDE * TAPS + tap) * (WIDTH / GROUP);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      const float addition = to_float(own[u32(GROUP % VECTOR ? column + i : column) / GROUP]);
      sum.at[i] = fmaf(weights[tap].at[i] + addition, input.at[i], sum.at[i]);
    }
  }
  if constexpr (SIDE == 1) {
    if (owns) {
      sum.store(residual + token * WIDTH + column);
    }
    const float squares = block_reduce(owns ? sum.sum_of_squares() : 0.0f, shared_memory<WarpSums>(), Sum{});
    sum = sum * factors * rsqrtf(squares / WIDTH + eps);
  }
  if (owns) {
    sum.store(output + token * WIDTH + column);
  }
}
