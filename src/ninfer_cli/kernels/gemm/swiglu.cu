// Joins gates and ups, for GEMMs without that epilogue.
//
// Parameters: Activation, GATE_STEP and UP_OFFSET. The i-th eight gate values start at column i * GATE_STEP, and their
// up values UP_OFFSET further: 16 and 8 for paired strips.
// Grid: (width / (THREADS * VECTOR), tokens).

extern "C" __global__ void __launch_bounds__(THREADS)
    gemm_swiglu(const bf16* input, int input_stride, int width, bf16* output, int output_stride) {
  pdl_launch_dependents();
  pdl_wait();
  const int run = blockIdx.x * THREADS + threadIdx.x;
  if (run < width / VECTOR) {
    const bf16* gate = input + u64(blockIdx.y) * input_stride + run * GATE_STEP;
    const Vector product = joined<Activation>(Vector::load(gate), Vector::load(gate + UP_OFFSET));
    product.store(output + u64(blockIdx.y) * output_stride + run * VECTOR);
  }
}
