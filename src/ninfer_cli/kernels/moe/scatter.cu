// Copies each token's row to the sorted positions of its pairs.
//
// Parameters: WIDTH, TOP_K.
// Grid: (tokens).

extern "C" __global__ void __launch_bounds__(THREADS)
    moe_scatter(const bf16* normed, const int* positions, bf16* sorted) {
  pdl_launch_dependents();
  pdl_wait();
  for (int column = threadIdx.x * VECTOR; column < WIDTH; column += THREADS * VECTOR) {
    const uint4 run = load_as<uint4>(normed + u64(blockIdx.x) * WIDTH + column);
#pragma unroll
    for (int choice = 0; choice < TOP_K; ++choice) {
      store_as(sorted + u64(positions[blockIdx.x * TOP_K + choice]) * WIDTH + column, run);
    }
  }
}
