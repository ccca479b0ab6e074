// The gated norm after delta/scan.cu, in place: factor * rms(x) * silu(z) over each head.
//
// Parameters: KEY_HEADS, VALUE_HEADS, TAPS, TILED.
// Grid: (vectors of a row / THREADS, tokens). A thread takes eight values.

#include "delta/output.cuh"

constexpr int WIDTH = VALUE_HEADS * HEAD_SIZE;

extern "C" __global__ void __launch_bounds__(THREADS)
    delta_finish(bf16* values, const bf16* z, int stride, const float* factor, float eps) {
  pdl_launch_dependents();
  pdl_wait();
  const int column = (blockIdx.x * THREADS + threadIdx.x) * VECTOR;
  const bool valid = column < WIDTH;
  bf16* run = values + u64(blockIdx.y) * WIDTH + column;
  const Vector x = valid ? Vector::load(run) : Vector{};
  const int gate_column = head_at(column / HEAD_SIZE) * HEAD_SIZE + column % HEAD_SIZE;
  const Vector gate = valid ? Vector::load(z + u64(blockIdx.y) * stride + gate_column) : Vector{};
  const float scale = rsqrtf(warp_sum<HEAD_SIZE / VECTOR>(x.sum_of_squares()) / HEAD_SIZE + eps);
  if (valid) {
    (x * scale * Vector::load(factor + column % HEAD_SIZE) * gate.map([](float v) { return silu(v); })).store(run);
  }
}
