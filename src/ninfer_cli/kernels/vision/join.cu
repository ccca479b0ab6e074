// Removes the padding that vision/heads.cu added from attention's output.
//
// Parameters: HEADS, HEAD_SIZE, UNPADDED_SIZE.
// Grid: (patches).

extern "C" __global__ void __launch_bounds__(THREADS) vision_join(const bf16* heads, bf16* output) {
  pdl_launch_dependents();
  pdl_wait();
  const u64 first_head = u64(blockIdx.x) * HEADS;
  for (int at = threadIdx.x * VECTOR; at < HEADS * UNPADDED_SIZE; at += THREADS * VECTOR) {
    const bf16* source = heads + (first_head + at / UNPADDED_SIZE) * HEAD_SIZE + at % UNPADDED_SIZE;
    store_as(output + first_head * UNPADDED_SIZE + at, load_as<uint4>(source));
  }
}
