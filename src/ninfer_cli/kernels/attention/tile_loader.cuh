// Finds a block's pages and copies its tiles. Load 2i is the keys of tile i, and load 2i + 1 its values.
#pragma once

#include "attention/block.cuh"
#include "attention/kv_cache.cuh"

using KvTile = KV::Tile<PART_KEYS>[PARTS];

// Whole warps call it, with loads in order.
struct TileLoader {
  const BlockInfo& block;
  const int* page_table;
  const KV::Page* cache;
  const KV::Page* overflow;
  int own_page = 0;  // each lane looks up one of the next parts, so that few copies wait for the page table

  // A part beyond the last key gets the last page.
  __device__ const KV::Page& page_of(int load, int part) {
    if constexpr (SLICED) {
      return cache[page_index(block.slice.page_of(block.span_index, block.first_key_of(load / 2)), block.kv_head)];
    }
    const int index = load / 2 * PARTS + part;
    if (load % 2 == KEYS_PLANE && index % WARP == 0) {
      const int own = index + lane_index();
      const int key = min(block.first_key_of(own / PARTS) + own % PARTS * PART_KEYS, block.keys - 1);
      own_page = RING_PAGES ? ring_page(block.span.slot, key) : page_table[key / PAGE_TOKENS];
      if (const int spare = RING_PAGES ? overflow_page(block.span, key) : IN_RING; spare != IN_RING) {
        own_page = ~spare;
      }
    }
    const int page = __shfl_sync(ALL_LANES, own_page, index % WARP);
    return RING_PAGES && page < 0 ? overflow[page_index(~page, block.kv_head)] : cache[page_index(page, block.kv_head)];
  }

  // The block starts a load, if it has that many, as one cp.async group.
  __device__ void load_async(KvTile& tile, int load) {
    if (load < 2 * block.tiles) {
      const int first_key = block.first_key_of(load / 2);
      const int first_token = PART_KEYS < PAGE_TOKENS ? first_key % PAGE_TOKENS : 0;
#pragma unroll
      for (int part = 0; part < PARTS; ++part) {
        const int valid = block.keys - first_key - part * PART_KEYS;
        KV::load_async(tile[part], page_of(load, part), load % 2, first_token, valid);
      }
    }
    cp_async_commit();
  }
};
