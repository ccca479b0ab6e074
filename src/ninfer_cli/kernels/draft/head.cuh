// Ranks a drafter's logits. Needs the parameters TOKENIZER_SIZE (here the head's valid rows), STRIDE and VOCABULARY.
// Ranks are those of the head's rows. `ids`, if given, has each row's token; tokens from VOCABULARY on are skipped.
#pragma once

#include "common/pass.cuh"
#include "sample/top_k.cuh"

__device__ inline int token_of(int row, const int* ids) {
  return ids ? ids[row] : row;
}

__device__ inline u64 draft_rank(float logit, int row, const int* ids) {
  return u32(token_of(row, ids)) < VOCABULARY ? rank_of(logit, row) : 0;
}

struct Candidate {
  int id;
  float logit;
};

// The whole block lists a row's `count` best tokens, and each thread gets the one at threadIdx.x % CANDIDATES. Past the
// last that is token 0, which is valid, with a logit of minus infinity. The block's shared memory must hold a TopK.
__device__ inline Candidate list_candidates(int count, const float* logits, const u64* slice_ranks, const int* ids) {
  TopK& top_k = shared_memory<TopK>();
  top_k.load(slice_ranks);
  u64 own = 0;
  for (int k = 0; k < count; ++k) {
    const u64 rank = top_k.best();
    own = k == threadIdx.x % CANDIDATES ? rank : own;
    if (k + 1 < count) {
      top_k.remove(rank, [&](int index) { return draft_rank(logits[index], index, ids); });
    }
  }
  return own ? Candidate{token_of(id_of(own), ids), score_of(own)} : Candidate{0, minus_infinity()};
}
