// A slice is the same run of pages from each span's context, as operands in a buffer: [span][page][KV head].
#pragma once

#include "common/pass.cuh"

struct Slice {
  int index;
  int pages;

  __device__ int first_key() const {
    return index * pages * PAGE_TOKENS;
  }

  __device__ int end_key() const {
    return first_key() + pages * PAGE_TOKENS;
  }

  // Returns the page of the buffer that holds a key.
  __device__ int page_of(int span, int key) const {
    return span * pages + (key - first_key()) / PAGE_TOKENS;
  }
};
