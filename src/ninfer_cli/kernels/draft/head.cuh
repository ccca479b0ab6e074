// Ranks a drafter's logits. Needs the parameters TOKENIZER_SIZE (here the head's valid rows), STRIDE and VOCABULARY.
// Ranks are those of the head's rows. `ids`, if given, has each row's token; tokens from VOCABULARY on are skipped.
#pragma once

#include "sample/slices.cuh"

__device__ inline int token_of(int row, const int* ids) {
  return ids ? ids[row] : row;
}

__device__ inline u64 draft_rank(float logit, int row, const int* ids) {
  return u32(token_of(row, ids)) < VOCABULARY ? rank_of(logit, row) : 0;
}

// Returns token 0, which is valid, if no row was left.
__device__ inline int ranked_token(u64 rank, const int* ids) {
  return rank ? token_of(id_of(rank), ids) : 0;
}
