// Quantises rows of bf16 to INT8, in the layout of inputs/int8.cuh.
//
// Parameters: CODE_BITS (of the weights that they will be multiplied by).
// Grid: (tokens, width / (THREADS * VECTOR)).

#include "inputs/int8.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    inputs_int8(const bf16* input, int stride, int width, u8* bytes, int tile_m) {
  pdl_launch_dependents();
  pdl_wait();
  const int column = (blockIdx.y * THREADS + threadIdx.x) * VECTOR;
  const Vector values = column < width ? Vector::load(input + u64(blockIdx.x) * stride + column) : Vector{};
  Int8Inputs{bytes, tile_m, ceil_div(width, TILE_COLUMNS)}.store<CODE_BITS>(blockIdx.x, column, values);
}
