// How a gated MLP joins its gate and its up. `Activation` in ops/protocol.py has the formulas.
#pragma once

struct Silu {
  __device__ static float join(float gate, float up) {
    return silu(gate) * up;
  }
};

// (1 + tanh(x)) / 2 is sigmoid(2x).
struct Gelu {
  __device__ static float join(float gate, float up) {
    constexpr float LINEAR = 1.5957691216057308f;  // sqrt(8 / pi)
    constexpr float CUBIC = 0.044715f * LINEAR;
    return gate * sigmoid(gate * fmaf(gate * gate, CUBIC, LINEAR)) * up;
  }
};

// Comparisons let NaN through, where fminf and fmaxf would drop it.
struct ClampedSwiglu {
  __device__ static float join(float gate, float up) {
    constexpr float LIMIT = 7.0f;
    constexpr float SLOPE = 1.702f;
    gate = gate > LIMIT ? LIMIT : gate;
    up = fabsf(up) > LIMIT ? copysignf(LIMIT, up) : up;
    return gate * sigmoid(SLOPE * gate) * (up + 1.0f);
  }
};

template <class Activation>
__device__ inline Vector joined(const Vector& gates, const Vector& ups) {
  Vector result;
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) {
    result.at[i] = Activation::join(gates.at[i], ups.at[i]);
  }
  return result;
}
