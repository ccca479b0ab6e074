// A row of WIDTH values that a block holds in registers, eight neighbours to a thread. Needs the parameter WIDTH.
#pragma once

constexpr int ROUNDS = ceil_div(WIDTH, THREADS * VECTOR);

using WarpSums = float[THREADS / WARP];

struct BlockRow {
  Vector values[ROUNDS];

  // Calls visit(vector, column) for each of the thread's vectors.
  template <class Visit>
  __device__ void each(Visit visit) {
#pragma unroll
    for (int i = 0; i < ROUNDS; ++i) {
      const int column = (i * THREADS + threadIdx.x) * VECTOR;
      if (column < WIDTH) {
        visit(values[i], column);
      }
    }
  }

  // Replaces each vector with combine(it, the other row's).
  template <class Combine>
  __device__ void join(const BlockRow& other, Combine combine) {
    each([&](Vector& value, int) { value = combine(value, other.values[&value - values]); });
  }

  __device__ void load(const float* row) {
    each([&](Vector& value, int column) { value = Vector::load(row + column); });
  }

  template <class Value>
  __device__ void store(Value* row) {
    each([&](Vector& value, int column) { value.store(row + column); });
  }

  __device__ void multiply(const BlockRow& other, float scale) {
    join(other, [&](const Vector& value, const Vector& factor) { return value * factor * scale; });
  }

  __device__ float mean_square(WarpSums& scratch) {
    float squares = 0.0f;
    each([&](Vector& value, int) { squares += value.sum_of_squares(); });
    return block_reduce(squares, scratch, Sum{}) / WIDTH;
  }

  // row = factor * rms(row).
  __device__ void normalise(const float* factor, float eps, WarpSums& scratch) {
    float squares = 0.0f;
    each([&](Vector& value, int column) {
      squares += value.sum_of_squares();
      value = value * Vector::load(factor + column);
    });
    const float scale = rsqrtf(block_reduce(squares, scratch, Sum{}) / WIDTH + eps);
    each([&](Vector& value, int) { value = value * scale; });
  }
};
