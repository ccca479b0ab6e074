// Sines and cosines for RoPE.
#pragma once

// This reduces the angle itself, because sincosf uses local memory to reduce large ones.
__device__ inline void rope_sincos(float angle, float& sine, float& cosine) {
  constexpr float TURN_HIGH = 6.2831854820251465f;
  constexpr float TURN_LOW = -1.7484556000744883e-7f;
  const float turns = rintf(angle * (1.0f / TURN_HIGH));
  const float rest = fmaf(-turns, TURN_LOW, fmaf(-turns, TURN_HIGH, angle));
  sincospif(rest * (2.0f / TURN_HIGH), &sine, &cosine);
}

// The rotation of two neighbouring values.
struct PairRotation {
  float sine;
  float cosine;

  __device__ static PairRotation by(float angle, float amplitude) {
    PairRotation unit;
    rope_sincos(angle, unit.sine, unit.cosine);
    return {unit.sine * amplitude, unit.cosine * amplitude};
  }

  // Takes them as bf16, and returns them as operands.
  __device__ u32 apply(u32 pair) const {
    return pack_operands(low_of(pair) * cosine - high_of(pair) * sine, high_of(pair) * cosine + low_of(pair) * sine);
  }
};
