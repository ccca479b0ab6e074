// Causal prefill attention over unquantised pages, on Hopper's wgmma. Its parameters and grid are attention/flash.cu's.
//
// Two warpgroups compute, and a third only copies. Tiles of keys and of values take turns in a ring: turn 2i holds the
// keys of tile i, and turn 2i + 1 its values. A warpgroup starts the scores of tile i together with the values of tile
// i - 1, and does the softmax of those scores while the values are still being multiplied.

#include "arch/hopper.cuh"
#include "attention/block.cuh"
#include "attention/kv_cache.cuh"

constexpr int SLABS = HEAD_SIZE / SLAB_COLUMNS;
constexpr int SLAB_RUNS = SLAB_COLUMNS / VECTOR;
constexpr int SLAB_FRAGMENTS = SLAB_COLUMNS / MMA_COLUMNS;
constexpr int ROUND_ROWS = WARPGROUP / SLAB_RUNS;
constexpr int KEY_STEPS = KEYS / MMA_DEPTH;
constexpr int SLAB_STEPS = SLAB_COLUMNS / MMA_DEPTH;
constexpr int COMPUTING_GROUPS = 2;
constexpr int COMPUTING_REGISTERS = 232;
constexpr int COPYING_REGISTERS = 40;
static_assert(THREADS == (COMPUTING_GROUPS + 1) * WARPGROUP && ROW_WARPS * WARP == COMPUTING_GROUPS * WARPGROUP);
static_assert(KEYS == PAGE_TOKENS && KEY_WARPS == 1 && CAUSAL && !WINDOW && !KV::CODED && DEPTH >= 3);

using Scores = float[SCORE_FRAGMENTS][4];
using Weights = u32[KEY_STEPS][4];

struct Shared {
  Slab<BLOCK_ROWS> queries[SLABS];
  Slab<KEYS> ring[DEPTH][SLABS];
  Arrivals filled[DEPTH];
  Arrivals emptied[DEPTH];

  __device__ SlabPlace take(int turn) {
    filled[turn % DEPTH].wait(turn / DEPTH);
    return SlabPlace::of(ring[turn % DEPTH]);
  }

  __device__ void give_back(int turn) {
    emptied[turn % DEPTH].arrive_as_warp();
  }
};
static_assert(sizeof(Shared) + SWIZZLE_BYTES <= SHARED_BYTES);

// Rows from `valid` on become zeros.
template <int ROWS, class Source>
__device__ inline void request_slabs(Slab<ROWS> (&slabs)[SLABS], int valid, Source source) {
  const int index = threadIdx.x % SLAB_RUNS;
#pragma unroll 4
  for (int first = 0; first < ROWS; first += ROUND_ROWS) {
    const int row = first + threadIdx.x % WARPGROUP / SLAB_RUNS;
    const operand* run = source(row) + index * VECTOR;
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {
      copy_async_or_zero(slabs[slab].run(row, index), run + slab * SLAB_COLUMNS, row < valid);
    }
  }
}

// The queries arrive with the first turn.
__device__ inline void copy(const Task& task, const int* own_pages, const KV::Page* cache, Shared& shared) {
#pragma unroll 1
  for (int turn = 0; turn < 2 * task.tiles; ++turn) {
    const int first_key = task.first_key_of(turn / 2);
    const KV::Page& page = cache[page_index(own_pages[first_key / PAGE_TOKENS], task.kv_head)];
    const operand* plane = page.planes[turn % 2 ? VALUES_PLANE : KEYS_PLANE][0];
    if (turn >= DEPTH) {
      shared.emptied[turn % DEPTH].wait(turn / DEPTH - 1);
    }
    request_slabs(shared.ring[turn % DEPTH], task.keys - first_key, [&](int row) { return plane + row * HEAD_SIZE; });
    shared.filled[turn % DEPTH].arrive_after_copies();
  }
  commit_copies();
  wait_copies<0>();
}

__device__ inline void start_scores(Scores& scores, SlabPlace queries, SlabPlace keys) {
  share_with_products();
  pin(scores);
  begin_products();
#pragma unroll
  for (int i = 0; i < SLABS * SLAB_STEPS; ++i) {
    const int slab = i / SLAB_STEPS;
    const int column = i % SLAB_STEPS * MMA_DEPTH;
    start_by_rows(scores, queries.at(slab * BLOCK_ROWS, column), keys.at(slab * KEYS, column), i > 0);
  }
  commit_products();
}

__device__ inline void start_outputs(Softmax& softmax, Weights& weights, SlabPlace values) {
  pin(softmax.outputs);
  pin(weights);
  begin_products();
#pragma unroll
  for (int i = 0; i < KEY_STEPS * SLABS; ++i) {
    const int slab = i % SLABS;
    const SlabPlace some_values = values.at(slab * KEYS + i / SLABS * MMA_DEPTH, 0);
    start_by_columns(softmax.outputs + slab * SLAB_FRAGMENTS, weights[i / SLABS], some_values);
  }
  commit_products();
}

__device__ inline void finish_outputs(Softmax& softmax, Weights& weights) {
  wait_products<0>();
  pin(softmax.outputs);
  pin(weights);
}

__device__ inline void to_weights(Weights& weights, const Scores& scores) {
#pragma unroll
  for (int i = 0; i < KEY_STEPS; ++i) {
    to_fragment(weights[i], scores[2 * i], scores[2 * i + 1]);
  }
}

__device__ inline void compute(const Task& task, SlabPlace queries, float scale, Softmax& softmax, Shared& shared) {
  Scores scores = {};
  Weights weights;
  // The outputs are in use meanwhile, so what they must shrink by is only noted.
  auto weigh = [&](int tile, float (&shrinks)[2]) {
    pin(scores);
    shared.give_back(2 * tile);
    task.hide(scores, task.first_key_of(tile));
    softmax.weigh(scores, scale, [&](int side, float top) { shrinks[side] = softmax.raise_sums(side, top); });
    pin(scores);
  };

  float unused[2];
  start_scores(scores, queries, shared.take(0));
  wait_products<0>();
  weigh(0, unused);
  to_weights(weights, scores);
  SlabPlace values = shared.take(1);
#pragma unroll 1
  for (int tile = 1; tile < task.tiles; ++tile) {
    start_scores(scores, queries, shared.take(2 * tile));
    start_outputs(softmax, weights, values);
    wait_products<1>();
    float shrinks[2] = {1.0f, 1.0f};
    weigh(tile, shrinks);
    values = shared.take(2 * tile + 1);  // Its loop also keeps the compiler from moving the wait above the softmax.
    finish_outputs(softmax, weights);
    shared.give_back(2 * tile - 1);
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      if (__any_sync(ALL_LANES, shrinks[side] != 1.0f)) {
        softmax.shrink_outputs(side, shrinks[side]);
      }
    }
    to_weights(weights, scores);
  }
  share_with_products();
  start_outputs(softmax, weights, values);
  finish_outputs(softmax, weights);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    attention_flash_wgmma(const Span* spans, const Reach* reaches, int extra_parts, int longest, const int* tables,
                     const operand* queries, const bf16* gates, int stride, const KV::Page* cache, float scale,
                     Partial* partials, bf16* output) {
  release_next_kernel();
  Shared& shared = swizzled_memory<Shared>();
  const Task task = {{reaches, extra_parts, longest}, spans};
  if (threadIdx.x < DEPTH) {
    shared.filled[threadIdx.x].start(WARPGROUP);
    shared.emptied[threadIdx.x].start(ROW_WARPS);
  }
  __syncthreads();
  wait_for_previous_kernel();
  if (task.is_empty()) {
    return;
  }

  const int warpgroup = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);  // so the compiler knows it is uniform
  if (warpgroup == COMPUTING_GROUPS) {
    give_up_registers<COPYING_REGISTERS>();
    if (task.tiles > 0) {
      request_slabs(shared.queries, task.rows, [&](int row) { return task.query_of(row, queries, stride); });
      copy(task, tables + reaches[task.span_index].pages_at, cache, shared);
    }
  } else {
    take_registers<COMPUTING_REGISTERS>();
    Softmax softmax;
    if (task.tiles > 0) {
      const SlabPlace own_queries = SlabPlace::of(shared.queries).at(warpgroup * BLOCK_ROWS / COMPUTING_GROUPS, 0);
      compute(task, own_queries, scale, softmax, shared);
    }
    task.store(softmax, gates, stride, partials, output);
  }
}
