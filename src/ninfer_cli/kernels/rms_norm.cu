// output = factor * rms(residual), for all rows or for those that `rows` lists.
//
// Parameters: WIDTH.
// Grid: (rows). A row stays in registers between its sum and its scaling.

constexpr int ROUNDS = ceil_div(WIDTH, THREADS * VECTOR);

struct Shared {
  float sums[THREADS / WARP];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

extern "C" __global__ void __launch_bounds__(THREADS)
    rms_norm(const float* residual, const int* rows, const float* factor, float eps, bf16* output) {
  release_next_kernel();
  const float* row = residual + u64(rows ? rows[blockIdx.x] : blockIdx.x) * WIDTH;
  wait_for_previous_kernel();

  Vector values[ROUNDS];
  float squares = 0.0f;
#pragma unroll
  for (int i = 0; i < ROUNDS; ++i) {
    const int column = (i * THREADS + threadIdx.x) * VECTOR;
    if (column < WIDTH) {
      const Vector value = Vector::load(row + column);
      squares += value.sum_of_squares();
      values[i] = value * Vector::load(factor + column);
    }
  }
  const float scale = rsqrtf(reduce_block(squares, shared_memory<Shared>().sums, Sum{}) / WIDTH + eps);
#pragma unroll
  for (int i = 0; i < ROUNDS; ++i) {
    const int column = (i * THREADS + threadIdx.x) * VECTOR;
    if (column < WIDTH) {
      (values[i] * scale).store(output + u64(blockIdx.x) * WIDTH + column);
    }
  }
}
