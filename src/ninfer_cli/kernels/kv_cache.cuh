// A layer's KV cache: [page][KV head] of KV::Page. Needs the parameters KV_HEADS, HEAD_SIZE, KV and RING_PAGES.
// If that is not 0, the layer sees only a window, and each slot has so many pages of its own that it goes round.
//
// KV is the *codec* of the cache's format, a struct in kv/ with these members:
//
//   Page                  one KV head's keys and values, its two *planes*, for PAGE_TOKENS tokens
//   transform(x)          an orthogonal map that queries and keys both go through
//   append(page, plane, token, x)
//   Tile<KEYS>            part of a plane in shared memory
//   request(tile, page, plane, first_token, valid)    the block starts copying a tile
//   score(scores, queries, tile, first, valid)        scores += 16 queries times the keys from row `first` on
//   mix(outputs, weights, tile, first, valid)         outputs += weights times the 16 values from row `first` on
//   CODED                 whether a tile holds something other than operands; if so there is also
//   expand(operands, tile, plane, valid)              the block decodes a tile into one of Bf16Kv
//
// In `transform` and `append` a whole warp takes part, and lane i holds values 8i to 8i + 7 of one head, if there are
// that many. A tile's rows from `valid` on count as zeros, since the cache is never cleared and may hold anything.
#pragma once

#include "kv/bf16.cuh"
#include "kv/int8.cuh"

constexpr int KEYS_PLANE = 0;
constexpr int VALUES_PLANE = 1;

__device__ inline int ring_page(int slot, int index) {
  return slot * RING_PAGES + index / PAGE_TOKENS % max(RING_PAGES, 1);
}

__device__ inline u64 page_index(int page, int kv_head) {
  return u64(page) * KV_HEADS + kv_head;
}
