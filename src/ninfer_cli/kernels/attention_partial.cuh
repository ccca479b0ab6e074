// What attention.cu leaves for attention_merge.cu. Needs the parameter HEAD_SIZE.
#pragma once

// What one split of the context contributes to one head's output, before the division by the sum of weights.
struct __align__(16) Partial {
  float values[HEAD_SIZE];
  float largest;  // the base-2 exponent that its weights are relative to
  float sum;      // 0 if it saw no key, and then `values` is not written
};

constexpr float LOWEST_SCORE = -1e30f;  // finite, so that the difference of two is a number
