// FlashAttention over the paged KV cache, for prefill and decode alike.
//
// Parameters: HEADS, KV_HEADS, HEAD_SIZE, KV, RING_PAGES, CAUSAL, WINDOW (0 for none), GATED, WARPS_M,
// BLOCK_N (keys in a tile), STAGES.
// Grid: (KV heads, row blocks, splits).
//
// Key and value tiles alternate in attention/pipeline.cuh. attention/block.cuh describes the tiling.

#include "attention/block.cuh"
#include "attention/pipeline.cuh"

// One warp's online softmax, in shared memory for `merge_warps_n`.
struct WarpPartial {
  float4 outputs[OUTPUT_FRAGMENTS][WARP];
  float4 totals[WARP];
};

struct Shared {
  PaddedRow<HEAD_SIZE> queries[BLOCK_M];
  union {
    KvPipeline pipeline;
    WarpPartial warp_partials[WARPS_N > 1 ? WARPS_M : 1][WARPS_N > 1 ? WARPS_N - 1 : 1];
  };
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Merges the results of a row's WARPS_N warps into the first. Each is a sum of two products, and fmaf fixes which is
// rounded first: the compiler would choose differently for rows g and g + 8, making a token's bits depend on its row.
__device__ inline void merge_warps_n(OnlineSoftmax& softmax, Shared& shared) {
  const int lane = lane_index();
  const int key_warp = warp_index() % WARPS_N;
  auto& warp_partials = shared.warp_partials[warp_index() / WARPS_N];
  __syncthreads();
  if (key_warp > 0) {
    WarpPartial& own = warp_partials[key_warp - 1];
#pragma unroll
    for (int i = 0; i < OUTPUT_FRAGMENTS; ++i) {
      const float(&fragment)[4] = softmax.outputs[i];
      own.outputs[i][lane] = make_float4(fragment[0], fragment[1], fragment[2], fragment[3]);
    }
    own.totals[lane] = make_float4(softmax.row_max[0], softmax.row_max[1], softmax.sums[0], softmax.sums[1]);
  }
  __syncthreads();
  if (key_warp > 0) {
    return;
  }
  float top[2] = {softmax.row_max[0], softmax.row_max[1]};
  for (const WarpPartial& other : warp_partials) {
    top[0] = fmaxf(top[0], other.totals[lane].x);
    top[1] = fmaxf(top[1], other.totals[lane].y);
  }
  softmax.raise_max(0, top[0]);
  softmax.raise_max(1, top[1]);
#pragma unroll 1
  for (const WarpPartial& other : warp_partials) {
    const float4 totals = other.totals[lane];
    const float rescale[2] = {fast_exp2(totals.x - top[0]), fast_exp2(totals.y - top[1])};
    softmax.sums[0] = fmaf(totals.z, rescale[0], softmax.sums[0]);
    softmax.sums[1] = fmaf(totals.w, rescale[1], softmax.sums[1]);
#pragma unroll
    for (int i = 0; i < OUTPUT_FRAGMENTS; ++i) {
      const float4 fragment = other.outputs[i][lane];
      softmax.outputs[i][0] = fmaf(fragment.x, rescale[0], softmax.outputs[i][0]);
      softmax.outputs[i][1] = fmaf(fragment.y, rescale[0], softmax.outputs[i][1]);
      softmax.outputs[i][2] = fmaf(fragment.z, rescale[1], softmax.outputs[i][2]);
      softmax.outputs[i][3] = fmaf(fragment.w, rescale[1], softmax.outputs[i][3]);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    attention_flash(const Span* spans, const Context* contexts, int extra_splits, int longest, const int* tables,
                    const operand* queries, const bf16* gates, int stride, const KV::Page* cache, float scale,
                    Partial* partials, bf16* output) {
  pdl_launch_dependents();
  Shared& shared = shared_memory<Shared>();
  const BlockInfo block = {{contexts, extra_splits, longest}, spans};
  const int* page_table = tables + contexts[block.span_index].pages_at;
  if (block.is_empty()) {
    pdl_wait();
    return;
  }

  auto prefetch = [&](int load) {
    if (load < 2 * block.tiles) {
      const int first_key = block.first_key_of(load / 2);
      const int number = RING_PAGES ? ring_page(block.span.slot, first_key) : page_table[first_key / PAGE_TOKENS];
      const KV::Page& page = cache[page_index(number, block.kv_head)];
      const int valid = block.keys - first_key;
      auto& buffer = shared.pipeline.buffers[load % KvPipeline::BUFFERS];
      KV::load_async(buffer, page, load % 2, first_key % PAGE_TOKENS, valid);
    }
  };

  // Tiles from earlier passes may load before the PDL wait. The first cp.async group holds them and the queries.
  if (block.first_key_of(min(STAGES / 2, block.tiles) - 1) + BLOCK_N > block.span.start) {
    pdl_wait();
  }
#pragma unroll 1
  for (int load = 0; load < STAGES - 1; ++load) {
    prefetch(load);
  }
  pdl_wait();
  if (block.tiles > 0) {
    cp_async_rows(shared.queries, block.rows, [&](int row) { return block.query_of(row, queries, stride); });
  }
#pragma unroll
  for (int load = 0; load < STAGES - 1; ++load) {
    cp_async_commit();
  }

  const int warp_key = warp_index() % WARPS_N * WARP_KEYS;
  OnlineSoftmax softmax;
#pragma unroll 1
  for (int tile = 0; tile < block.tiles; ++tile) {
    const int valid = block.keys - block.first_key_of(tile);
    const auto& key_tile = shared.pipeline.acquire(2 * tile, valid, prefetch);
    float scores[SCORE_FRAGMENTS][4] = {};
    KvPipeline::Reader::mma_qk(scores, shared.queries + block.warp_row, key_tile, warp_key, valid);
    block.mask(scores, block.first_key_of(tile) + warp_key);
    softmax.exponentiate(scores, scale, [&](int side, float top) { softmax.raise_max(side, top); });

    const auto& value_tile = shared.pipeline.acquire(2 * tile + 1, valid, prefetch);
#pragma unroll
    for (int i = 0; i < SCORE_FRAGMENTS; i += 2) {
      u32 probs[4];
      to_a_fragment(probs, scores[i], scores[i + 1]);
      KvPipeline::Reader::mma_pv(softmax.outputs, probs, value_tile, warp_key + i * MMA_N, valid);
    }
  }

  if constexpr (WARPS_N > 1) {
    if (block.tiles > 0) {
      merge_warps_n(softmax, shared);
    }
    if (warp_index() % WARPS_N > 0) {
      return;
    }
  }
  if constexpr (KV::ROTATES_VALUES) {
    hadamard_rows(softmax.outputs);  // it is linear, so partial results can be merged afterwards
  }
  block.store(softmax, gates, stride, partials, output);
}
