// Flash attention over the paged cache, for prefill and decode alike.
//
// Parameters: HEADS, KV_HEADS, HEAD_SIZE, KV, RING_PAGES, CAUSAL, WINDOW (0 for none), GATED, ROW_WARPS,
// KEYS (in a tile), DEPTH.
// Grid: (KV heads, row blocks, parts).
//
// A *row* is one query head of one token; the heads that share a KV head are neighbouring rows, so a decode step reads
// each key once. ROW_WARPS warps take 16 rows each, and KEY_WARPS warps divide each tile's keys. Tiles of keys and of
// values take turns in attention_ring.cuh. Where a span has several parts, they take its tiles in turn and leave
// partial results for attention_merge.cu. Which part and warp a key goes to does not depend on where the span ends, so a
// token gets the same bits alone and among drafts.

#include "attention_partial.cuh"
#include "attention_ring.cuh"
#include "fragments.cuh"

constexpr int GROUP = HEADS / KV_HEADS;
constexpr int KEY_WARPS = THREADS / WARP / ROW_WARPS;
constexpr int BLOCK_ROWS = ROW_WARPS * MMA_ROWS;
constexpr int WARP_KEYS = KEYS / KEY_WARPS;
constexpr int SCORE_FRAGMENTS = WARP_KEYS / MMA_COLUMNS;
constexpr int OUTPUT_FRAGMENTS = HEAD_SIZE / MMA_COLUMNS;
static_assert(PAGE_TOKENS % KEYS == 0 && WARP_KEYS % MMA_DEPTH == 0);

// A lane's share of the running softmax of rows g and g + 8.
struct Softmax {
  float outputs[OUTPUT_FRAGMENTS][4] = {};
  float largest[2] = {LOWEST_SCORE, LOWEST_SCORE};
  float sums[2] = {};  // of this lane's keys only

  __device__ void raise_largest(int side, float value) {
    const float shrink = fast_exp2(largest[side] - value);
    largest[side] = value;
    sums[side] *= shrink;
#pragma unroll
    for (int i = 0; i < OUTPUT_FRAGMENTS; ++i) {
      outputs[i][2 * side] *= shrink;
      outputs[i][2 * side + 1] *= shrink;
    }
  }

  // Turns scores into weights. `scale` makes them base-2 exponents.
  __device__ void weigh(float (&scores)[SCORE_FRAGMENTS][4], float scale) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      float top = LOWEST_SCORE;
#pragma unroll
      for (int i = 0; i < SCORE_FRAGMENTS; ++i) {
        top = fmaxf(top, fmaxf(scores[i][2 * side], scores[i][2 * side + 1]));
      }
      top = reduce_lanes<QUAD>(top, Largest{}) * scale;
      if (__any_sync(ALL_LANES, top > largest[side])) {
        raise_largest(side, fmaxf(top, largest[side]));
      }
#pragma unroll
      for (int i = 0; i < 2 * SCORE_FRAGMENTS; ++i) {
        float& score = scores[i / 2][2 * side + i % 2];
        score = fast_exp2(fmaf(score, scale, -largest[side]));
        sums[side] += score;
      }
    }
  }
};

// A Softmax on its way to the first key warp.
struct Handover {
  float4 outputs[OUTPUT_FRAGMENTS][WARP];
  float4 totals[WARP];
};

struct Shared {
  PaddedRow<HEAD_SIZE> queries[BLOCK_ROWS];
  union {
    KvRing ring;
    Handover handovers[KEY_WARPS > 1 ? ROW_WARPS : 1][KEY_WARPS > 1 ? KEY_WARPS - 1 : 1];
  };
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Adds the other key warps' results to the first one's.
__device__ inline void gather_key_warps(Softmax& softmax, Shared& shared) {
  const int lane = lane_index();
  const int key_warp = warp_index() % KEY_WARPS;
  auto& handovers = shared.handovers[warp_index() / KEY_WARPS];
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
    softmax.sums[0] += totals.z * shrink[0];
    softmax.sums[1] += totals.w * shrink[1];
#pragma unroll
    for (int i = 0; i < OUTPUT_FRAGMENTS; ++i) {
      const float4 fragment = other.outputs[i][lane];
      softmax.outputs[i][0] += fragment.x * shrink[0];
      softmax.outputs[i][1] += fragment.y * shrink[0];
      softmax.outputs[i][2] += fragment.z * shrink[1];
      softmax.outputs[i][3] += fragment.w * shrink[1];
    }
  }
}

// Sets the scores of keys that a row's token does not see to minus infinity.
__device__ inline void hide(float (&scores)[SCORE_FRAGMENTS][4], int first_key, int keys, const int (&positions)[2]) {
#pragma unroll
  for (int i = 0; i < SCORE_FRAGMENTS; ++i) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int key = first_key + i * MMA_COLUMNS + lane_index() % QUAD * 2 + j % 2;
      const int lead = key - positions[j / 2];
      const bool hidden = (CAUSAL ? lead > 0 : key >= keys) || (WINDOW && (lead >= WINDOW || -lead >= WINDOW));
      scores[i][j] = hidden ? minus_infinity() : scores[i][j];
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    attention(const Span* spans, const Reach* reaches, int extra_parts, int longest, const int* tables,
              const operand* queries, const bf16* gates, int stride, const KV::Page* cache, float scale,
              Partial* partials, bf16* output) {
  release_next_kernel();
  Shared& shared = shared_memory<Shared>();
  const Division division = {reaches, extra_parts, longest};
  const int span_index = division.span_of(blockIdx.z, gridDim.z - extra_parts);
  const Span span = spans[span_index];
  const int* own_pages = tables + reaches[span_index].pages_at;
  const int kv_head = blockIdx.x;
  const int split = blockIdx.z - division.first_part(span_index);
  const int splits = division.splits(span_index);
  const int first_row = (gridDim.y - 1 - blockIdx.y) * BLOCK_ROWS;  // the longest blocks start first
  const int rows = min(BLOCK_ROWS, span.tokens * GROUP - first_row);
  if (rows <= 0 || split >= splits) {
    wait_for_previous_kernel();
    return;
  }
  const int keys = span.start + (CAUSAL ? (first_row + rows - 1) / GROUP + 1 : span.tokens);
  const int first_tile = split + (WINDOW ? max(span.start - WINDOW + 1, 0) / KEYS : 0);
  const int tiles = ceil_div(ceil_div(keys, KEYS) - first_tile, splits);
  auto first_key_of = [&](int tile) { return (first_tile + tile * splits) * KEYS; };

  auto request = [&](int turn) {
    if (turn < 2 * tiles) {
      const int first_key = first_key_of(turn / 2);
      const int number = RING_PAGES ? ring_page(span.slot, first_key) : own_pages[first_key / PAGE_TOKENS];
      const KV::Page& page = cache[page_index(number, kv_head)];
      KV::request(shared.ring.slots[turn % KvRing::SLOTS], page, turn % 2, first_key % PAGE_TOKENS, keys - first_key);
    }
  };

  // Tiles from earlier passes need not wait. The first group of copies holds all of these and the queries.
  if (first_key_of(min(DEPTH / 2, tiles) - 1) + KEYS > span.start) {
    wait_for_previous_kernel();
  }
#pragma unroll 1
  for (int turn = 0; turn < DEPTH - 1; ++turn) {
    request(turn);
  }
  wait_for_previous_kernel();
  if (tiles > 0) {
    request_rows(shared.queries, rows, [&](int row) {
      const int head = kv_head * GROUP + (first_row + row) % GROUP;
      return queries + u64(span.first_row + (first_row + row) / GROUP) * stride + head * HEAD_SIZE;
    });
  }
#pragma unroll
  for (int turn = 0; turn < DEPTH - 1; ++turn) {
    commit_copies();
  }

  const int warp_row = warp_index() / KEY_WARPS * MMA_ROWS;
  const int own_rows[2] = {warp_row + lane_index() / QUAD, warp_row + lane_index() / QUAD + MMA_ROWS / 2};
  const int positions[2] = {span.start + (first_row + own_rows[0]) / GROUP,
                            span.start + (first_row + own_rows[1]) / GROUP};
  const int first_position = span.start + (first_row + warp_row) / GROUP;
  const int warp_key = warp_index() % KEY_WARPS * WARP_KEYS;
  Softmax softmax;
#pragma unroll 1
  for (int tile = 0; tile < tiles; ++tile) {
    const int valid = keys - first_key_of(tile);
    const auto& key_tile = shared.ring.take(2 * tile, valid, request);
    float scores[SCORE_FRAGMENTS][4] = {};
    KvRing::Reader::score(scores, shared.queries + warp_row, key_tile, warp_key, valid);
    const int first_key = first_key_of(tile) + warp_key;
    if (WINDOW || first_key + WARP_KEYS - 1 > first_position) {
      hide(scores, first_key, keys, positions);
    }
    softmax.weigh(scores, scale);

    const auto& value_tile = shared.ring.take(2 * tile + 1, valid, request);
#pragma unroll
    for (int i = 0; i < SCORE_FRAGMENTS; i += 2) {
      u32 weights[4];
      to_fragment(weights, scores[i], scores[i + 1]);
      KvRing::Reader::mix(softmax.outputs, weights, value_tile, warp_key + i * MMA_COLUMNS, valid);
    }
  }

  if constexpr (KEY_WARPS > 1) {
    if (tiles > 0) {
      gather_key_warps(softmax, shared);
    }
    if (warp_index() % KEY_WARPS > 0) {
      return;
    }
  }
  if constexpr (KV::ROTATES_VALUES) {
    hadamard_rows(softmax.outputs);  // it is linear, so partial results can be merged afterwards
  }
  const int column = lane_index() % QUAD * 2;
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const float sum = sum_lanes<QUAD>(softmax.sums[side]);
    const int own_token = (first_row + own_rows[side]) / GROUP;
    const u64 token = span.first_row + own_token;
    const int head = kv_head * GROUP + (first_row + own_rows[side]) % GROUP;
    if (own_rows[side] < rows && splits > 1) {
      Partial& partial = partials[division.partial_index(blockIdx.z, own_token, head)];
      partial.largest = softmax.largest[side];
      partial.sum = sum;
      if (tiles > 0) {
#pragma unroll
        for (int i = 0; i < OUTPUT_FRAGMENTS; ++i) {
          const float2 pair = make_float2(softmax.outputs[i][2 * side], softmax.outputs[i][2 * side + 1]);
          store_as(partial.values + i * MMA_COLUMNS + column, pair);
        }
      }
    } else if (own_rows[side] < rows) {
      const float inverse = 1.0f / sum;
      u32 gate_pairs[OUTPUT_FRAGMENTS];
#pragma unroll
      for (int i = 0; i < OUTPUT_FRAGMENTS; ++i) {
        gate_pairs[i] = GATED ? load_as<u32>(gates + token * stride + head * HEAD_SIZE + i * MMA_COLUMNS + column) : 0;
      }
#pragma unroll
      for (int i = 0; i < OUTPUT_FRAGMENTS; ++i) {
        const float low_gate = GATED ? sigmoid(low_of(gate_pairs[i])) : 1.0f;
        const float high_gate = GATED ? sigmoid(high_of(gate_pairs[i])) : 1.0f;
        const float low = softmax.outputs[i][2 * side] * inverse * low_gate;
        const float high = softmax.outputs[i][2 * side + 1] * inverse * high_gate;
        store_as(output + (token * HEADS + head) * HEAD_SIZE + i * MMA_COLUMNS + column, pack_pair(low, high));
      }
    }
  }
}
