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
struct Handover {
  float4 outputs[OUTPUT_FRAGMENTS][WARP];
  float4 totals[WARP];
};

struct Shared {
  PaddedRow<HEAD_SIZE> queries[BLOCK_M];
  union {
    KvRing ring;
    Handover handovers[WARPS_N > 1 ? WARPS_M : 1][WARPS_N > 1 ? WARPS_N - 1 : 1];
  };
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Merges the results of a row's WARPS_N warps into the first. Each is a sum of two products, and fmaf fixes which is
// rounded first: the compiler would choose differently for rows g and g + 8, making a token's bits depend on its row.
__device__ inline void gather_key_warps(Softmax& softmax, Shared& shared) {
  const int lane = lane_index();
  const int key_warp = warp_index() % WARPS_N;
  auto& handovers = shared.handovers[warp_index() / WARPS_N];
  __syncthreads();
  if (key_warp > 0) {
    Handover& own = handovers[key_warp - 1];
#pragma unroll
    for (int i = 0; i < OUTPUT_FRAGMENTS; ++i) {
      const float(&fragment)[4] = softmax.outputs[i];
      own.outputs[i][lane] = make_float4(fragment[0], fragment[1], fragment[2], fragment[3]);
    }
    own.totals[lane] = make_float4(softmax.largest[0], softmax.largest[1], softmax.sums[0], softmax.sums[1]);
  }
  __syncthreads();
  if (key_warp > 0) {
    return;
  }
  float top[2] = {softmax.largest[0], softmax.largest[1]};
  for (const Handover& other : handovers) {
    top[0] = fmaxf(top[0], other.totals[lane].x);
    top[1] = fmaxf(top[1], other.totals[lane].y);
  }
  softmax.raise_largest(0, top[0]);
  softmax.raise_largest(1, top[1]);
#pragma unroll 1
  for (const Handover& other : handovers) {
    const float4 totals = other.totals[lane];
    const float shrink[2] = {fast_exp2(totals.x - top[0]), fast_exp2(totals.y - top[1])};
    softmax.sums[0] = fmaf(totals.z, shrink[0], softmax.sums[0]);
    softmax.sums[1] = fmaf(totals.w, shrink[1], softmax.sums[1]);
#pragma unroll
    for (int i = 0; i < OUTPUT_FRAGMENTS; ++i) {
      const float4 fragment = other.outputs[i][lane];
      softmax.outputs[i][0] = fmaf(fragment.x, shrink[0], softmax.outputs[i][0]);
      softmax.outputs[i][1] = fmaf(fragment.y, shrink[0], softmax.outputs[i][1]);
      softmax.outputs[i][2] = fmaf(fragment.z, shrink[1], softmax.outputs[i][2]);
      softmax.outputs[i][3] = fmaf(fragment.w, shrink[1], softmax.outputs[i][3]);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    attention_flash(const Span* spans, const Reach* reaches, int extra_parts, int longest, const int* tables,
              const operand* queries, const bf16* gates, int stride, const KV::Page* cache, float scale,
              Partial* partials, bf16* output) {
  pdl_launch_dependents();
  Shared& shared = shared_memory<Shared>();
  const Task task = {{reaches, extra_parts, longest}, spans};
  const int* own_pages = tables + reaches[task.span_index].pages_at;
  if (task.is_empty()) {
    pdl_wait();
    return;
  }

  auto request = [&](int turn) {
    if (turn < 2 * task.tiles) {
      const int first_key = task.first_key_of(turn / 2);
      const int number = RING_PAGES ? ring_page(task.span.slot, first_key) : own_pages[first_key / PAGE_TOKENS];
      const KV::Page& page = cache[page_index(number, task.kv_head)];
      const int valid = task.keys - first_key;
      KV::request(shared.ring.slots[turn % KvRing::SLOTS], page, turn % 2, first_key % PAGE_TOKENS, valid);
    }
  };

  // Tiles from earlier passes may load before the PDL wait. The first cp.async group holds them and the queries.
  if (task.first_key_of(min(STAGES / 2, task.tiles) - 1) + BLOCK_N > task.span.start) {
    pdl_wait();
  }
#pragma unroll 1
  for (int turn = 0; turn < STAGES - 1; ++turn) {
    request(turn);
  }
  pdl_wait();
  if (task.tiles > 0) {
    cp_async_rows(shared.queries, task.rows, [&](int row) { return task.query_of(row, queries, stride); });
  }
#pragma unroll
  for (int turn = 0; turn < STAGES - 1; ++turn) {
    cp_async_commit();
  }

  const int warp_key = warp_index() % WARPS_N * WARP_KEYS;
  Softmax softmax;
#pragma unroll 1
  for (int tile = 0; tile < task.tiles; ++tile) {
    const int valid = task.keys - task.first_key_of(tile);
    const auto& key_tile = shared.ring.take(2 * tile, valid, request);
    float scores[SCORE_FRAGMENTS][4] = {};
    KvRing::Reader::score(scores, shared.queries + task.warp_row, key_tile, warp_key, valid);
    task.hide(scores, task.first_key_of(tile) + warp_key);
    softmax.weigh(scores, scale, [&](int side, float top) { softmax.raise_largest(side, top); });

    const auto& value_tile = shared.ring.take(2 * tile + 1, valid, request);
#pragma unroll
    for (int i = 0; i < SCORE_FRAGMENTS; i += 2) {
      u32 weights[4];
      to_a_fragment(weights, scores[i], scores[i + 1]);
      KvRing::Reader::mix(softmax.outputs, weights, value_tile, warp_key + i * MMA_N, valid);
    }
  }

  if constexpr (WARPS_N > 1) {
    if (task.tiles > 0) {
      gather_key_warps(softmax, shared);
    }
    if (warp_index() % WARPS_N > 0) {
      return;
    }
  }
  if constexpr (KV::ROTATES_VALUES) {
    hadamard_rows(softmax.outputs);  // it is linear, so partial results can be merged afterwards
  }
  task.store(softmax, gates, stride, partials, output);
}
