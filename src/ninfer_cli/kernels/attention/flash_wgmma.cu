// Causal prefill attention over unquantised pages, on Hopper's wgmma. Parameters and grid are as in attention/flash.cu.
//
// It is warp-specialised: one producer warpgroup copies, and two consumers compute. Key and value tiles alternate in a
// multistage pipeline: load 2i is the keys of tile i, and load 2i + 1 its values. A consumer issues QK of tile i
// together with PV of tile i - 1, and does the softmax of tile i while that PV is still running.

#include "arch/hopper.cuh"
#include "attention/block.cuh"
#include "attention/kv_cache.cuh"

constexpr int SLABS = HEAD_SIZE / SWIZZLE_COLUMNS;
constexpr int SLAB_RUNS = SWIZZLE_COLUMNS / VECTOR;
constexpr int SLAB_FRAGMENTS = SWIZZLE_COLUMNS / MMA_N;
constexpr int ROUND_ROWS = WARPGROUP / SLAB_RUNS;
constexpr int KEY_STEPS = BLOCK_N / MMA_K;
constexpr int SLAB_STEPS = SWIZZLE_COLUMNS / MMA_K;
constexpr int COMPUTING_GROUPS = 2;
constexpr int COMPUTING_REGISTERS = 232;
constexpr int COPYING_REGISTERS = 40;
static_assert(THREADS == (COMPUTING_GROUPS + 1) * WARPGROUP && WARPS_M * WARP == COMPUTING_GROUPS * WARPGROUP);
static_assert(BLOCK_N == PAGE_TOKENS && WARPS_N == 1 && CAUSAL && !WINDOW && !KV::CODED && STAGES >= 3);

using Scores = float[SCORE_FRAGMENTS][4];
using Weights = u32[KEY_STEPS][4];

struct Shared {
  SwizzledTile<BLOCK_M> queries[SLABS];
  SwizzledTile<BLOCK_N> ring[STAGES][SLABS];
  Mbarrier filled[STAGES];
  Mbarrier emptied[STAGES];

  __device__ SmemDescriptor take(int turn) {
    filled[turn % STAGES].wait(turn / STAGES);
    return SmemDescriptor::of(ring[turn % STAGES]);
  }

  __device__ void give_back(int turn) {
    emptied[turn % STAGES].arrive_as_warp();
  }
};
static_assert(sizeof(Shared) + SWIZZLE_BYTES <= SHARED_BYTES);

// Rows from `valid` on become zeros.
template <int ROWS, class Source>
__device__ inline void request_slabs(SwizzledTile<ROWS> (&slabs)[SLABS], int valid, Source source) {
  const int index = threadIdx.x % SLAB_RUNS;
#pragma unroll 4
  for (int first = 0; first < ROWS; first += ROUND_ROWS) {
    const int row = first + threadIdx.x % WARPGROUP / SLAB_RUNS;
    const operand* run = source(row) + index * VECTOR;
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {
      cp_async_zfill(slabs[slab].run(row, index), run + slab * SWIZZLE_COLUMNS, row < valid);
    }
  }
}

// The queries arrive with the first load.
__device__ inline void copy(const Task& task, const int* own_pages, const KV::Page* cache, Shared& shared) {
#pragma unroll 1
  for (int turn = 0; turn < 2 * task.tiles; ++turn) {
    const int first_key = task.first_key_of(turn / 2);
    const KV::Page& page = cache[page_index(own_pages[first_key / PAGE_TOKENS], task.kv_head)];
    const operand* plane = page.planes[turn % 2 ? VALUES_PLANE : KEYS_PLANE][0];
    if (turn >= STAGES) {
      shared.emptied[turn % STAGES].wait(turn / STAGES - 1);
    }
    request_slabs(shared.ring[turn % STAGES], task.keys - first_key, [&](int row) { return plane + row * HEAD_SIZE; });
    shared.filled[turn % STAGES].arrive_after_cp_async();
  }
  cp_async_commit();
  cp_async_wait<0>();
}

__device__ inline void start_scores(Scores& scores, SmemDescriptor queries, SmemDescriptor keys) {
  fence_proxy_async();
  fence_registers(scores);
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < SLABS * SLAB_STEPS; ++i) {
    const int slab = i / SLAB_STEPS;
    const int column = i % SLAB_STEPS * MMA_K;
    wgmma_ss(scores, queries.at(slab * BLOCK_M, column), keys.at(slab * BLOCK_N, column), i > 0);
  }
  wgmma_commit();
}

__device__ inline void start_outputs(Softmax& softmax, Weights& weights, SmemDescriptor values) {
  fence_registers(softmax.outputs);
  fence_registers(weights);
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < KEY_STEPS * SLABS; ++i) {
    const int slab = i % SLABS;
    const SmemDescriptor some_values = values.at(slab * BLOCK_N + i / SLABS * MMA_K, 0);
    wgmma_rs_trans(softmax.outputs + slab * SLAB_FRAGMENTS, weights[i / SLABS], some_values);
  }
  wgmma_commit();
}

__device__ inline void finish_outputs(Softmax& softmax, Weights& weights) {
  wgmma_wait<0>();
  fence_registers(softmax.outputs);
  fence_registers(weights);
}

__device__ inline void to_weights(Weights& weights, const Scores& scores) {
#pragma unroll
  for (int i = 0; i < KEY_STEPS; ++i) {
    to_a_fragment(weights[i], scores[2 * i], scores[2 * i + 1]);
  }
}

__device__ inline void compute(const Task& task, SmemDescriptor queries, float scale, Softmax& softmax, Shared& shared) {
  Scores scores = {};
  Weights weights;
  // A PV wgmma is still writing the outputs, so their rescaling is put off.
  auto weigh = [&](int tile, float (&shrinks)[2]) {
    fence_registers(scores);
    shared.give_back(2 * tile);
    task.hide(scores, task.first_key_of(tile));
    softmax.weigh(scores, scale, [&](int side, float top) { shrinks[side] = softmax.raise_sums(side, top); });
    fence_registers(scores);
  };

  float unused[2];
  start_scores(scores, queries, shared.take(0));
  wgmma_wait<0>();
  weigh(0, unused);
  to_weights(weights, scores);
  SmemDescriptor values = shared.take(1);
#pragma unroll 1
  for (int tile = 1; tile < task.tiles; ++tile) {
    start_scores(scores, queries, shared.take(2 * tile));
    start_outputs(softmax, weights, values);
    wgmma_wait<1>();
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
  fence_proxy_async();
  start_outputs(softmax, weights, values);
  finish_outputs(softmax, weights);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    attention_flash_wgmma(const Span* spans, const Reach* reaches, int extra_parts, int longest, const int* tables,
                     const operand* queries, const bf16* gates, int stride, const KV::Page* cache, float scale,
                     Partial* partials, bf16* output) {
  pdl_launch_dependents();
  Shared& shared = swizzled_memory<Shared>();
  const Task task = {{reaches, extra_parts, longest}, spans};
  if (threadIdx.x < STAGES) {
    shared.filled[threadIdx.x].init(WARPGROUP);
    shared.emptied[threadIdx.x].init(WARPS_M);
  }
  __syncthreads();
  pdl_wait();
  if (task.is_empty()) {
    return;
  }

  const int warpgroup = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);  // so the compiler knows it is uniform
  if (warpgroup == COMPUTING_GROUPS) {
    setmaxnreg_dec<COPYING_REGISTERS>();
    if (task.tiles > 0) {
      request_slabs(shared.queries, task.rows, [&](int row) { return task.query_of(row, queries, stride); });
      copy(task, tables + reaches[task.span_index].pages_at, cache, shared);
    }
  } else {
    setmaxnreg_inc<COMPUTING_REGISTERS>();
    Softmax softmax;
    if (task.tiles > 0) {
      const SmemDescriptor own_queries = SmemDescriptor::of(shared.queries).at(warpgroup * BLOCK_M / COMPUTING_GROUPS, 0);
      compute(task, own_queries, scale, softmax, shared);
    }
    task.store(softmax, gates, stride, partials, output);
  }
}
