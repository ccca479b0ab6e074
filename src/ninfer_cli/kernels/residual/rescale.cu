// Scales fp32 values in place, and then applies any soft cap: for an embedding's rows, and for logits.
//
// Parameters: CAPPED.
// Grid: (rows, width / (THREADS * VECTOR)).

extern "C" __global__ void __launch_bounds__(THREADS)
    residual_rescale(float* values, int width, float scale, float soft_cap) {
  pdl_launch_dependents();
  pdl_wait();
  const int column = (blockIdx.y * THREADS + threadIdx.x) * VECTOR;
  if (column < width) {
    float* run = values + u64(blockIdx.x) * width + column;
    (Vector::load(run) * scale).map([&](float x) { return CAPPED ? soft_cap * tanhf(x / soft_cap) : x; }).store(run);
  }
}
