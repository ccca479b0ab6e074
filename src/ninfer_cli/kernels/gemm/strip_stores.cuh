// The store epilogues of gemm/epilogues.cuh, vectorised for a thread that holds a whole strip's sums for one token.
#pragma once

#include "gemm/swizzled_inputs.cuh"

struct StripOutputs {
  void* values;
  int stride;
  SwizzledInputs swizzled_copy;  // a SwiGLU's output is also written here, for the next GEMM

  template <class Value>
  __device__ Value* at(int token, int column) const {
    return static_cast<Value*>(values) + u64(token) * stride + column;
  }

  __device__ void store(StoreBf16, int token, int strip, const Vector& top, const Vector& bottom) const {
    top.store(at<bf16>(token, strip * TILE_ROWS));
    bottom.store(at<bf16>(token, strip * TILE_ROWS + SIDE_ROWS));
  }

  __device__ void store(StoreFp32, int token, int strip, const Vector& top, const Vector& bottom) const {
    top.store(at<float>(token, strip * TILE_ROWS));
    bottom.store(at<float>(token, strip * TILE_ROWS + SIDE_ROWS));
  }

  template <class Activation>
  __device__ void store(StoreGated<Activation>, int token, int strip, const Vector& gate, const Vector& up) const {
    const Vector product = joined<Activation>(gate, up);
    product.store(at<bf16>(token, strip * SIDE_ROWS));
    if (swizzled_copy.values) {
      swizzled_copy.store(token, strip * SIDE_ROWS, product);
    }
  }
};
