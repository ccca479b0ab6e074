// output = activate(input + bias). Input and output may be the same memory.
//
// Parameters: WIDTH, ACTIVATION, Output.
// Grid: (rows).

enum Activation { IDENTITY, TANH_GELU, EXACT_GELU };

__device__ inline float activate(float x) {
  constexpr float TWICE_ROOT_TWO_OVER_PI = 1.5957691216057308f;
  constexpr float CUBIC = 0.044715f;
  constexpr float ROOT_HALF = 0.7071067811865476f;
  if constexpr (ACTIVATION == TANH_GELU) {
    return x * sigmoid(TWICE_ROOT_TWO_OVER_PI * fmaf(CUBIC * x * x, x, x));
  } else if constexpr (ACTIVATION == EXACT_GELU) {
    return 0.5f * x * (1.0f + erff(x * ROOT_HALF));
  } else {
    return x;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    vision_activate(const bf16* input, int stride, const float* bias, Output* output, int output_stride) {
  pdl_launch_dependents();
  pdl_wait();
  const u64 row = blockIdx.x;
  for (int at = threadIdx.x * VECTOR; at < WIDTH; at += THREADS * VECTOR) {
    const Vector sum = Vector::load(input + row * stride + at) + Vector::load(bias + at);
    sum.map([](float x) { return activate(x); }).store(output + row * output_stride + at);
  }
}
