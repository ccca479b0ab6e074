// Finds the smoothing factor of each column from sample activations, as in SmoothQuant (Xiao et al., 2022).
//
// Parameters: WIDTH.
// Grid: (1).
//
// The error of a rounded row grows with its norm, which a few columns of the activations dominate. Dividing a column by
// the square root of its RMS, and multiplying the weights by that, makes the product of the two norms about least.
// Every token counts alike, whatever its size. One that is zero or not finite is left out.

constexpr float FLOOR = 0.125f;  // added to a column's mean square, since a quiet column may be louder in a real prompt

extern "C" __global__ void __launch_bounds__(THREADS)
    scaled_smooth(const bf16* input, int input_stride, int tokens, bf16* factors) {
  pdl_wait();
  float* inverse_rms = &shared_memory<float>();
  for (int token = warp_index(); token < tokens; token += THREADS / WARP) {
    float squares = 0.0f;
    for (int column = lane_index() * VECTOR; column < WIDTH; column += WARP * VECTOR) {
      squares += Vector::load(input + u64(token) * input_stride + column).sum_of_squares();
    }
    const float mean_square = warp_sum(squares) / WIDTH;
    if (lane_index() == 0) {
      inverse_rms[token] = mean_square > 1e-36f && mean_square < 1e36f ? rsqrtf(mean_square) : 0.0f;
    }
  }
  __syncthreads();

  for (int column = threadIdx.x * VECTOR; column < WIDTH; column += THREADS * VECTOR) {
    Vector squares = {};
    for (int token = 0; token < tokens; ++token) {
      if (inverse_rms[token] > 0.0f) {
        const Vector values = Vector::load(input + u64(token) * input_stride + column) * inverse_rms[token];
        squares = squares + values * values;
      }
    }
    squares.map([&](float sum) { return sqrtf(sqrtf(sum / tokens + FLOOR)); }).store(factors + column);
  }
}
