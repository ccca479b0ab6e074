// A row of logits is cut into slices, and a slice's best rank says whether it can matter at all.
// Needs the parameter TOKENIZER_SIZE.
#pragma once

#include "common/pass.cuh"
#include "sample/rank.cuh"

constexpr int SLICE = WARP * VECTOR;
constexpr int SLICES = ceil_div(TOKENIZER_SIZE, SLICE);
constexpr u64 NOT_FINITE_RANK = ~0ull;
