// Reads memory and discards it, to measure the peak bandwidth.
//
// Parameters: ROUNDS.
// Grid: (vectors / (THREADS * ROUNDS)).

extern "C" __global__ void __launch_bounds__(THREADS) memory_read(const uint4* vectors, u32* sink) {
  pdl_launch_dependents();
  const uint4* own = vectors + u64(blockIdx.x) * THREADS * ROUNDS + threadIdx.x;
  u32 bits = 0;
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    const uint4 vector = __ldcg(own + round * THREADS);
    bits ^= vector.x ^ vector.y ^ vector.z ^ vector.w;
  }
  pdl_wait();
  if (bits == 1) {  // rare, but the compiler cannot know, and keeps the loads
    *sink = bits;
  }
}
