// A layer's paged KV cache: [page][KV head] of KV::Page. Needs the parameters KV_HEADS, HEAD_SIZE, KV and RING_PAGES.
// If that is not 0, the layer has a sliding window, and keeps its pages as attention/ring.cuh says.
//
// KV is the *codec* of the cache's format, a struct with these members:
//
//   Page                  one KV head's keys and values, its two *planes*, for PAGE_TOKENS tokens
//   transform(x)          an orthogonal map that queries and keys both go through
//   append(page, plane, token, x)
//   Tile<BLOCK_N>         part of a plane in shared memory
//   load_async(tile, page, plane, first_token, valid) the block starts copying a tile
//   visit_keys(tile, first, visit)                    calls visit(column, A fragment) along the 16 keys from `first` on
//   load_values(patch, tile, first, column, valid)    reads the ValuePatch that starts at that row and column
//   KeyPlane, ValuePlane  in a quantised format, the structs that kv/plane.cuh describes
//
// In `transform` and `append` a whole warp takes part, and lane i holds values 8i to 8i + 7 of one head, if there are
// that many. A tile's rows from `valid` on count as zeros, since the cache is never cleared and may hold anything.
// `visit_keys` may give anything for them, as their scores are masked.
#pragma once

#include "attention/ring.cuh"
#include "kv/bf16.cuh"
#include "kv/e8.cuh"
#include "kv/fp8.cuh"
#include "kv/int4.cuh"
#include "kv/int8.cuh"
#include "kv/levels.cuh"
#include "kv/packed.cuh"
#include "kv/quantised.cuh"

struct Int8Kv : QuantisedKv<kv::Int8, kv::Int8> {};
struct Fp8Kv : QuantisedKv<kv::Packed<kv::Fp8>, kv::Packed<kv::Fp8>> {};
struct Rk8v4Kv : QuantisedKv<kv::Int8, kv::Packed<kv::Int4>> {};
struct Rk4v4Kv : QuantisedKv<kv::Packed<kv::Lloyd>, kv::Packed<kv::Int4>> {};
struct Rk2v4Kv : QuantisedKv<kv::E8Keys, kv::Packed<kv::Int4>> {};
struct Nvfp4Kv : QuantisedKv<kv::Packed<kv::Fp4>, kv::Packed<kv::Fp4>, true> {};
struct K8v4Kv : QuantisedKv<kv::Packed<kv::Fp8>, kv::Packed<kv::Fp4>, true> {};

__device__ inline u64 page_index(int page, int kv_head) {
  return u64(page) * KV_HEADS + kv_head;
}
