// output[c] = input[columns[c]] in each row.
//
// Grid: (tokens, width / (THREADS * VECTOR)).

extern "C" __global__ void __launch_bounds__(THREADS)
    inputs_permute(const bf16* input, int input_stride, const int* columns, bf16* output, int width) {
  pdl_launch_dependents();
  const int first = (blockIdx.y * THREADS + threadIdx.x) * VECTOR;
  int sources[VECTOR];
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) {
    sources[i] = first < width ? columns[first + i] : 0;
  }
  pdl_wait();

  const bf16* row = input + u64(blockIdx.x) * input_stride;
  Vector values;
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) {
    values.at[i] = to_float(row[sources[i]]);
  }
  if (first < width) {
    values.store(output + u64(blockIdx.x) * width + first);
  }
}
