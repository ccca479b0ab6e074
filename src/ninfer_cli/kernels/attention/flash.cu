// FlashAttention over pages of operands, for prefill.
//
// Parameters: HEADS, KV_HEADS, HEAD_SIZE, KV, RING_PAGES, CAUSAL, WINDOW (0 for none), SINKS, GATED, SLICED,
// ROTATED_VALUES (whether outputs must undo a Hadamard transform), BLOCK_M (rows in a block), BLOCK_N (keys in a tile),
// STAGES.
// Grid: (KV heads, row blocks, splits).
//
// Key and value tiles alternate in attention/pipeline.cuh. attention/block.cuh describes the tiling.

#include "attention/pipeline.cuh"
#include "attention/softmax.cuh"

static_assert(BLOCK_M == THREADS / WARP * MMA_M && PARTS == 1);

struct Shared {
  PaddedRow<HEAD_SIZE> queries[BLOCK_M];
  Pipeline pipeline;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    attention_flash(const Span* spans, const Context* contexts, int extra_splits, int longest, const int* tables,
                    const operand* queries, const bf16* gates, int stride, const KV::Page* cache, float scale,
                    Partial* partials, bf16* output, int slice_index, int slice_pages, const float* sinks,
                    const KV::Page* overflow) {
  pdl_launch_dependents();
  Shared& shared = shared_memory<Shared>();
  const BlockInfo block = {{contexts, extra_splits, longest}, spans, {slice_index, slice_pages}};
  TileLoader loader = {block, tables + contexts[block.span_index].pages_at, cache, overflow};
  if (block.is_empty()) {
    pdl_wait();
    return;
  }
  shared.pipeline.start(loader);
  if (block.tiles > 0) {
    cp_async_rows(shared.queries, block.rows, [&](int row) { return queries + block.offset_of(row, stride); });
  }
  cp_async_commit();
  OnlineSoftmax softmax;
  softmax.resume(block, partials, output);
  cp_async_wait<0>();

#pragma unroll 1
  for (int tile = 0; tile < block.tiles; ++tile) {
    const auto& keys = shared.pipeline.acquire(loader, 2 * tile)[0].rows;
    float scores[SCORE_FRAGMENTS][4] = {};
#pragma unroll
    for (int column = 0; column < HEAD_SIZE; column += MMA_K) {
      u32 query[4];
      load_a_fragment(query, shared.queries + warp_row(), column);
      mma_nt(scores, query, keys, column);
    }
    mask(scores, block, block.first_key_of(tile));
    softmax.exponentiate(scores, scale,
                         [&](int side, float top) { softmax.rescale_outputs(side, softmax.update_max(side, top)); });

    const auto& values = shared.pipeline.acquire(loader, 2 * tile + 1)[0].rows;
#pragma unroll
    for (int i = 0; i < SCORE_FRAGMENTS; i += 2) {
      u32 probs[4];
      to_a_fragment(probs, scores[i], scores[i + 1]);
      mma_nn(softmax.outputs, probs, values + i * MMA_N);
    }
  }
  softmax.store(block, gates, stride, sinks, partials, output);
}
