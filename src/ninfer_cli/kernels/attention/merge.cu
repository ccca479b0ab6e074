// Merges the split-KV partial results of FlashAttention and applies the gate.
//
// Parameters: HEADS, KV_HEADS, HEAD_SIZE, SINKS, GATED.
// Grid: (heads * SLICES, the longest span's tokens, spans). Warps divide the splits, and a lane takes eight values.

#include "attention/split_kv.cuh"

constexpr int WARPS = THREADS / WARP;
constexpr int WARP_SPLITS = ceil_div(MAX_SPLITS, WARPS);
constexpr int SLICES = ceil_div(HEAD_SIZE, THREADS);  // of a head's columns
constexpr int SLICE = HEAD_SIZE / SLICES;
static_assert(SLICE % VECTOR == 0);

struct Shared {
  float values[WARPS][SLICE];
  float sums[WARPS];
  float row_max[WARPS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

extern "C" __global__ void __launch_bounds__(THREADS)
    attention_merge(const Span* spans, const Context* contexts, int extra_splits, const Partial* partials,
                    const bf16* gates, int stride, bf16* output, const float* sinks) {
  pdl_launch_dependents();
  Shared& shared = shared_memory<Shared>();
  const SplitKv split_kv = {contexts, extra_splits, int(gridDim.y)};
  const Span span = spans[blockIdx.z];
  const int first_split = split_kv.first_split(blockIdx.z);
  const int splits = split_kv.splits(blockIdx.z);
  pdl_wait();
  if (splits == 1 || blockIdx.y >= span.tokens) {
    return;
  }
  const int head = blockIdx.x / SLICES;
  const int first_column = blockIdx.x % SLICES * SLICE;
  const u64 token = span.first_row + blockIdx.y;
  const int column = min(lane_index() * VECTOR, SLICE - VECTOR);
  const bool writes = threadIdx.x < SLICE;
  const int own_column = head * HEAD_SIZE + first_column + threadIdx.x;
  const float gate = GATED && writes ? sigmoid(to_float(gates[token * stride + own_column])) : 1.0f;

  // All loads are issued at once, so some fetch values that were never written. Those are not used.
  Vector values[WARP_SPLITS];
  float row_max[WARP_SPLITS];
  float sums[WARP_SPLITS];
  float top = MIN_SCORE;
#pragma unroll
  for (int i = 0; i < WARP_SPLITS; ++i) {
    const int split = i * WARPS + warp_index();
    const Partial& partial = partials[split_kv.partial_index(first_split + min(split, splits - 1), blockIdx.y, head)];
    values[i] = Vector::load(partial.values + first_column + column);
    row_max[i] = partial.row_max;
    sums[i] = split < splits ? partial.sum : 0.0f;
    top = fmaxf(top, row_max[i]);
  }
  top = block_reduce(top, shared.row_max, Max{});

  Vector total = {};
  float sum = 0.0f;
#pragma unroll
  for (int i = 0; i < WARP_SPLITS; ++i) {
    if (sums[i] != 0.0f) {
      const float rescale = fast_exp2(row_max[i] - top);
      sum = fmaf(sums[i], rescale, sum);
#pragma unroll
      for (int j = 0; j < VECTOR; ++j) {
        total.at[j] = fmaf(values[i].at[j], rescale, total.at[j]);
      }
    }
  }
  if (lane_index() * VECTOR < SLICE) {
    total.store(shared.values[warp_index()] + column);
  }
  if (lane_index() == 0) {
    shared.sums[warp_index()] = sum;
  }
  __syncthreads();

  if (writes) {
    float value = 0.0f;
    float weight = 0.0f;
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) {
      value += shared.values[warp][threadIdx.x];
      weight += shared.sums[warp];
    }
    output[token * HEADS * HEAD_SIZE + own_column] = to_bf16(value / (weight + sink_weight(sinks, head, top)) * gate);
  }
}
