// The rows and keys of a FlashAttention block. Needs the parameters of attention/flash.cu.
//
// A row is one query head of one token. The heads of a GQA group are neighbouring rows, so a decode step reads each key
// once. With split-KV, a span's splits take its tiles round-robin and leave partial results for attention/merge.cu.
// A key's split does not depend on where the span starts or ends, unless a window has tiles of several pages.
//
// If SLICED, a launch sees only one slice of each context, which has been made of a quantised cache or of latents, and
// there is no split-KV. A block whose keys go on past the slice carries its results over to the next launch.
#pragma once

#include "attention/slice.cuh"
#include "attention/split_kv.cuh"

constexpr int GQA_GROUP = HEADS / KV_HEADS;
// A tile is part of a page, or several whole pages. A *part* is what one page gives to it.
constexpr int PART_KEYS = BLOCK_N < PAGE_TOKENS ? BLOCK_N : PAGE_TOKENS;
constexpr int PARTS = BLOCK_N / PART_KEYS;
static_assert(PAGE_TOKENS % PART_KEYS == 0 && BLOCK_N % PART_KEYS == 0 && !(SLICED && WINDOW));

// The grid is (KV heads, row blocks, splits).
struct BlockInfo {
  const SplitKv split_kv;
  const Span* const spans;
  const Slice slice;
  const int span_index = split_kv.span_of(blockIdx.z, gridDim.z - split_kv.extra_splits);
  const Span span = spans[span_index];
  const int kv_head = blockIdx.x;
  const int split = SLICED ? 0 : blockIdx.z - split_kv.first_split(span_index);
  const int splits = SLICED ? 1 : split_kv.splits(span_index);
  const int first_row = (gridDim.y - 1 - blockIdx.y) * BLOCK_M;  // the longest blocks start first
  const int rows = min(BLOCK_M, span.tokens * GQA_GROUP - first_row);
  const int keys = span.start + (CAUSAL ? (first_row + rows - 1) / GQA_GROUP + 1 : span.tokens);
  const int first_part = WINDOW ? max(span.start + first_row / GQA_GROUP - WINDOW + 1, 0) / PART_KEYS : 0;
  const int turn = WINDOW && PARTS == 1 ? (split + splits - first_part % splits) % splits : split;
  const int first_key = SLICED ? slice.first_key() : first_part * PART_KEYS + turn * BLOCK_N;
  const int tiles = ceil_div((carries_over() ? slice.end_key() : keys) - first_key, splits * BLOCK_N);

  __device__ bool carries_over() const {
    return SLICED && keys > slice.end_key();
  }

  __device__ bool is_empty() const {
    return rows <= 0 || split >= splits || (SLICED && tiles <= 0);
  }

  __device__ int first_key_of(int tile) const {
    return first_key + tile * splits * BLOCK_N;
  }

  // It counts from the span's first token.
  __device__ int token_of(int row) const {
    return (first_row + row) / GQA_GROUP;
  }

  __device__ int head_of(int row) const {
    return kv_head * GQA_GROUP + (first_row + row) % GQA_GROUP;
  }

  __device__ int position_of(int row) const {
    return span.start + token_of(row);
  }

  // Returns a row's place in queries, gates or outputs, whose tokens are `stride` apart.
  __device__ u64 offset_of(int row, int stride) const {
    return u64(span.first_row + token_of(row)) * stride + head_of(row) * HEAD_SIZE;
  }

  __device__ Partial& partial_of(int row, Partial* partials) const {
    return partials[split_kv.partial_index(blockIdx.z, token_of(row), head_of(row))];
  }

  // Whether the token at `position` must not see a key.
  __device__ bool hides(int key, int position) const {
    const int lead = key - position;
    return (CAUSAL ? lead > 0 : key >= keys) || (WINDOW && ((!CAUSAL && lead >= WINDOW) || -lead >= WINDOW));
  }
};
