// A row of logits is cut into slices of 256, so that top-k can skip every slice whose best rank is too low.
// Needs the parameter TOKENIZER_SIZE.
#pragma once

#include "common/pass.cuh"
#include "sample/rank.cuh"

constexpr int SLICE = WARP * VECTOR;
constexpr int SLICES = ceil_div(TOKENIZER_SIZE, SLICE);
constexpr u64 NOT_FINITE_RANK = ~0ull;

// A lane's scores from id `first` on, or zeros if that is past the tokenizer's ids.
__device__ inline Vector load_scores(const float* scores, int first) {
  return first < TOKENIZER_SIZE ? Vector::load(scores + first) : Vector{};
}
