// A FlashAttention block's work and its online softmax. Needs the parameters of attention/flash.cu.
//
// A row is one query head of one token. The heads of a GQA group are neighbouring rows, so a decode step reads each key
// once. WARPS_M warps take 16 rows each, and WARPS_N warps divide each tile's keys. With split-KV, a span's splits take
// its tiles round-robin and leave partial results for attention/merge.cu. A key's split and warp do not depend on where
// the span ends, so a token gets the same bits alone and among drafts.
#pragma once

#include "attention/split_kv.cuh"
#include "common/fragments.cuh"

constexpr int GQA_GROUP = HEADS / KV_HEADS;
constexpr int WARPS_N = THREADS / WARP / WARPS_M;
constexpr int BLOCK_M = WARPS_M * MMA_M;
constexpr int WARP_KEYS = BLOCK_N / WARPS_N;
constexpr int SCORE_FRAGMENTS = WARP_KEYS / MMA_N;
constexpr int OUTPUT_FRAGMENTS = HEAD_SIZE / MMA_N;
static_assert(PAGE_TOKENS % BLOCK_N == 0 && WARP_KEYS % MMA_K == 0);

// A lane's part of the online softmax of rows g and g + 8 (sides 0 and 1).
struct OnlineSoftmax {
  float outputs[OUTPUT_FRAGMENTS][4] = {};
  float row_max[2] = {MIN_SCORE, MIN_SCORE};
  float sums[2] = {};  // of this lane's keys only

  // Sets a row's maximum and rescales its sum. Returns the factor that the outputs need too.
  __device__ float update_max(int side, float value) {
    const float rescale = fast_exp2(row_max[side] - value);
    row_max[side] = value;
    sums[side] *= rescale;
    return rescale;
  }

  __device__ void rescale_outputs(int side, float rescale) {
#pragma unroll
    for (int i = 0; i < OUTPUT_FRAGMENTS; ++i) {
      outputs[i][2 * side] *= rescale;
      outputs[i][2 * side + 1] *= rescale;
    }
  }

  __device__ void raise_max(int side, float value) {
    rescale_outputs(side, update_max(side, value));
  }

  // Turns scores into unnormalised probabilities. `scale` makes them base-2 exponents, and raise(side, max) must do the
  // work of `raise_max`.
  template <class Raise>
  __device__ void exponentiate(float (&scores)[SCORE_FRAGMENTS][4], float scale, Raise raise) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      float top = MIN_SCORE;
#pragma unroll
      for (int i = 0; i < SCORE_FRAGMENTS; ++i) {
        top = fmaxf(top, fmaxf(scores[i][2 * side], scores[i][2 * side + 1]));
      }
      top = warp_reduce<QUAD>(top, Max{}) * scale;
      if (__any_sync(ALL_LANES, top > row_max[side])) {
        raise(side, fmaxf(top, row_max[side]));
      }
#pragma unroll
      for (int i = 0; i < 2 * SCORE_FRAGMENTS; ++i) {
        float& score = scores[i / 2][2 * side + i % 2];
        score = fast_exp2(fmaf(score, scale, -row_max[side]));
        sums[side] += score;
      }
    }
  }
};

// The rows and keys of this block, in a grid of (KV heads, row blocks, splits).
struct BlockInfo {
  const SplitKv split_kv;
  const Span* const spans;
  const int span_index = split_kv.span_of(blockIdx.z, gridDim.z - split_kv.extra_splits);
  const Span span = spans[span_index];
  const int kv_head = blockIdx.x;
  const int split = blockIdx.z - split_kv.first_split(span_index);
  const int splits = split_kv.splits(span_index);
  const int first_row = (gridDim.y - 1 - blockIdx.y) * BLOCK_M;  // the longest blocks start first
  const int rows = min(BLOCK_M, span.tokens * GQA_GROUP - first_row);
  const int keys = span.start + (CAUSAL ? (first_row + rows - 1) / GQA_GROUP + 1 : span.tokens);
  const int first_tile = split + (WINDOW ? max(span.start - WINDOW + 1, 0) / BLOCK_N : 0);
  const int tiles = ceil_div(ceil_div(keys, BLOCK_N) - first_tile, splits);
  const int warp_row = warp_index() / WARPS_N * MMA_M;

  __device__ bool is_empty() const {
    return rows <= 0 || split >= splits;
  }

  __device__ int first_key_of(int tile) const {
    return (first_tile + tile * splits) * BLOCK_N;
  }

  __device__ const operand* query_of(int row, const operand* queries, int stride) const {
    const int head = kv_head * GQA_GROUP + (first_row + row) % GQA_GROUP;
    return queries + u64(span.first_row + (first_row + row) / GQA_GROUP) * stride + head * HEAD_SIZE;
  }

  __device__ int own_row(int side) const {
    return warp_row + lane_index() / QUAD + side * MMA_M / 2;
  }

  __device__ int position_of(int row) const {
    return span.start + (first_row + row) / GQA_GROUP;
  }

  // Sets the scores of keys that a row's token does not see to minus infinity. `first_key` is the warp's.
  __device__ void mask(float (&scores)[SCORE_FRAGMENTS][4], int first_key) const {
    if (!WINDOW && first_key + WARP_KEYS - 1 <= position_of(warp_row)) {
      return;
    }
    const int positions[2] = {position_of(own_row(0)), position_of(own_row(1))};
#pragma unroll
    for (int i = 0; i < SCORE_FRAGMENTS; ++i) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int key = first_key + i * MMA_N + lane_index() % QUAD * 2 + j % 2;
        const int lead = key - positions[j / 2];
        const bool masked = (CAUSAL ? lead > 0 : key >= keys) || (WINDOW && (lead >= WINDOW || -lead >= WINDOW));
        scores[i][j] = masked ? minus_infinity() : scores[i][j];
      }
    }
  }

  // Stores the warp's rows: as partial results under split-KV, and otherwise normalised and gated.
  __device__ void store(const OnlineSoftmax& softmax, const bf16* gates, int stride, Partial* partials,
                        bf16* output) const {
    const int column = lane_index() % QUAD * 2;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const float sum = warp_sum<QUAD>(softmax.sums[side]);
      const int own_token = (first_row + own_row(side)) / GQA_GROUP;
      const u64 token = span.first_row + own_token;
      const int head = kv_head * GQA_GROUP + (first_row + own_row(side)) % GQA_GROUP;
      if (own_row(side) < rows && splits > 1) {
        Partial& partial = partials[split_kv.partial_index(blockIdx.z, own_token, head)];
        partial.row_max = softmax.row_max[side];
        partial.sum = sum;
        if (tiles > 0) {
#pragma unroll
          for (int i = 0; i < OUTPUT_FRAGMENTS; ++i) {
            const float2 pair = make_float2(softmax.outputs[i][2 * side], softmax.outputs[i][2 * side + 1]);
            store_as(partial.values + i * MMA_N + column, pair);
          }
        }
      } else if (own_row(side) < rows) {
        const float inverse = 1.0f / sum;
        const bf16* own_gates = gates + token * stride + head * HEAD_SIZE + column;
        u32 gate_pairs[OUTPUT_FRAGMENTS];
#pragma unroll
        for (int i = 0; i < OUTPUT_FRAGMENTS; ++i) {
          gate_pairs[i] = GATED ? load_as<u32>(own_gates + i * MMA_N) : 0;
        }
#pragma unroll
        for (int i = 0; i < OUTPUT_FRAGMENTS; ++i) {
          const float low_gate = GATED ? sigmoid(low_of(gate_pairs[i])) : 1.0f;
          const float high_gate = GATED ? sigmoid(high_of(gate_pairs[i])) : 1.0f;
          const float low = softmax.outputs[i][2 * side] * inverse * low_gate;
          const float high = softmax.outputs[i][2 * side + 1] * inverse * high_gate;
          store_as(output + (token * HEADS + head) * HEAD_SIZE + i * MMA_N + column, pack_bf16x2(low, high));
        }
      }
    }
  }
};
