// Causal prefill attention on Hopper's wgmma. Parameters and grid are as in attention/flash.cu.
//
// It is warp-specialised: one producer warpgroup copies, and two consumers compute. Key and value tiles alternate in a
// multistage pipeline: load 2i is the keys of tile i, and load 2i + 1 its values. A consumer issues QK of tile i
// together with PV of tile i - 1, and does the softmax of tile i while that PV is still running.

#include "arch/ptx/tma.cuh"
#include "arch/ptx/wgmma.cuh"
#include "attention/softmax.cuh"
#include "attention/tile_loader.cuh"

constexpr int SUBTILES = HEAD_SIZE / SWIZZLE_COLUMNS;
constexpr int SUBTILE_RUNS = SWIZZLE_COLUMNS / VECTOR;
constexpr int SUBTILE_FRAGMENTS = SWIZZLE_COLUMNS / MMA_N;
constexpr int ROUND_ROWS = WARPGROUP / SUBTILE_RUNS;
constexpr int KEY_STEPS = BLOCK_N / MMA_K;
constexpr int SUBTILE_STEPS = SWIZZLE_COLUMNS / MMA_K;
constexpr int CONSUMER_GROUPS = 2;
constexpr int CONSUMER_REGISTERS = 232;
constexpr int PRODUCER_REGISTERS = 40;
static_assert(THREADS == (CONSUMER_GROUPS + 1) * WARPGROUP && BLOCK_M == CONSUMER_GROUPS * WARPGROUP / WARP * MMA_M);
static_assert(BLOCK_N == PAGE_TOKENS && CAUSAL && STAGES >= 3);

using Scores = float[SCORE_FRAGMENTS][4];
using Probs = u32[KEY_STEPS][4];

struct Shared {
  SwizzledTile<BLOCK_M> queries[SUBTILES];
  SwizzledTile<BLOCK_N> pipeline[STAGES][SUBTILES];
  Mbarrier full[STAGES];
  Mbarrier empty[STAGES];

  __device__ SmemDescriptor acquire(int load) {
    full[load % STAGES].wait(load / STAGES);
    return SmemDescriptor::of(pipeline[load % STAGES]);
  }

  __device__ auto& claim(int load) {
    if (load >= STAGES) {
      empty[load % STAGES].wait(load / STAGES - 1);
    }
    return pipeline[load % STAGES];
  }

  __device__ void release(int load) {
    empty[load % STAGES].arrive_as_warp();
  }
};
static_assert(sizeof(Shared) + SWIZZLE_BYTES <= SHARED_BYTES);

// Rows from `valid` on become zeros.
template <int ROWS, class Source>
__device__ inline void cp_async_swizzled(SwizzledTile<ROWS> (&subtiles)[SUBTILES], int valid, Source source) {
  const int index = threadIdx.x % SUBTILE_RUNS;
#pragma unroll 4
  for (int first = 0; first < ROWS; first += ROUND_ROWS) {
    const int row = first + threadIdx.x % WARPGROUP / SUBTILE_RUNS;
    const operand* run = source(row) + index * VECTOR;
#pragma unroll
    for (int subtile = 0; subtile < SUBTILES; ++subtile) {
      cp_async_zfill(subtiles[subtile].run(row, index), run + subtile * SWIZZLE_COLUMNS, row < valid);
    }
  }
}

// The queries arrive with the first load.
__device__ inline void produce(TileLoader& loader, Shared& shared) {
  const BlockInfo& block = loader.block;
#pragma unroll 1
  for (int load = 0; load < 2 * block.tiles; ++load) {
    const operand* plane = loader.page_of(load, 0).planes[load % 2][0];
    cp_async_swizzled(shared.claim(load), block.keys - block.first_key_of(load / 2),
                      [&](int row) { return plane + row * HEAD_SIZE; });
    shared.full[load % STAGES].arrive_after_cp_async();
  }
  cp_async_commit();
  cp_async_wait<0>();
}

__device__ inline void issue_qk(Scores& scores, SmemDescriptor queries, SmemDescriptor keys) {
  fence_proxy_async();
  fence_registers(scores);
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < SUBTILES * SUBTILE_STEPS; ++i) {
    const int subtile = i / SUBTILE_STEPS;
    const int column = i % SUBTILE_STEPS * MMA_K;
    wgmma_ss(scores, queries.at(subtile * BLOCK_M, column), keys.at(subtile * BLOCK_N, column), i > 0);
  }
  wgmma_commit();
}

__device__ inline void issue_pv(OnlineSoftmax& softmax, Probs& probs, SmemDescriptor values) {
  fence_registers(softmax.outputs);
  fence_registers(probs);
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < KEY_STEPS * SUBTILES; ++i) {
    const int subtile = i % SUBTILES;
    const SmemDescriptor some_values = values.at(subtile * BLOCK_N + i / SUBTILES * MMA_K, 0);
    wgmma_rs_trans(softmax.outputs + subtile * SUBTILE_FRAGMENTS, probs[i / SUBTILES], some_values);
  }
  wgmma_commit();
}

__device__ inline void wait_pv(OnlineSoftmax& softmax, Probs& probs) {
  wgmma_wait<0>();
  fence_registers(softmax.outputs);
  fence_registers(probs);
}

__device__ inline void to_probs(Probs& probs, const Scores& scores) {
#pragma unroll
  for (int i = 0; i < KEY_STEPS; ++i) {
    to_a_fragment(probs[i], scores[2 * i], scores[2 * i + 1]);
  }
}

__device__ inline void consume(const BlockInfo& block, SmemDescriptor queries, float scale, OnlineSoftmax& softmax,
                               Shared& shared) {
  Scores scores = {};
  Probs probs;
  // A PV wgmma is still writing the outputs, so their rescaling is put off.
  auto exponentiate = [&](int tile, float (&rescales)[2]) {
    fence_registers(scores);
    shared.release(2 * tile);
    mask(scores, block, block.first_key_of(tile));
    softmax.exponentiate(scores, scale, [&](int side, float top) { rescales[side] = softmax.update_max(side, top); });
    fence_registers(scores);
  };

  auto rescale = [&](const float (&rescales)[2]) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      if (__any_sync(ALL_LANES, rescales[side] != 1.0f)) {
        softmax.rescale_outputs(side, rescales[side]);
      }
    }
  };

  float first_rescales[2] = {1.0f, 1.0f};
  issue_qk(scores, queries, shared.acquire(0));
  wgmma_wait<0>();
  exponentiate(0, first_rescales);
  if constexpr (SLICED) {
    rescale(first_rescales);
  }
  to_probs(probs, scores);
  SmemDescriptor values = shared.acquire(1);
#pragma unroll 1
  for (int tile = 1; tile < block.tiles; ++tile) {
    issue_qk(scores, queries, shared.acquire(2 * tile));
    issue_pv(softmax, probs, values);
    wgmma_wait<1>();
    float rescales[2] = {1.0f, 1.0f};
    exponentiate(tile, rescales);
    values = shared.acquire(2 * tile + 1);  // Its loop also keeps the compiler from moving the wait above the softmax.
    wait_pv(softmax, probs);
    shared.release(2 * tile - 1);
    rescale(rescales);
    to_probs(probs, scores);
  }
  fence_proxy_async();
  issue_pv(softmax, probs, values);
  wait_pv(softmax, probs);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    attention_flash_wgmma(const Span* spans, const Context* contexts, int extra_splits, int longest, const int* tables,
                          const operand* queries, const bf16* gates, int stride, const KV::Page* cache, float scale,
                          Partial* partials, bf16* output, int slice_index, int slice_pages, const float* sinks,
                          const KV::Page* overflow) {
  pdl_launch_dependents();
  Shared& shared = swizzled_memory<Shared>();
  const BlockInfo block = {{contexts, extra_splits, longest}, spans, {slice_index, slice_pages}};
  if (threadIdx.x < STAGES) {
    shared.full[threadIdx.x].init(WARPGROUP);
    shared.empty[threadIdx.x].init(BLOCK_M / MMA_M);
  }
  __syncthreads();
  pdl_wait();
  if (block.is_empty()) {
    return;
  }

  const int warpgroup = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);  // so the compiler knows it is uniform
  if (warpgroup == CONSUMER_GROUPS) {
    setmaxnreg_dec<PRODUCER_REGISTERS>();
    if (block.tiles > 0) {
      cp_async_swizzled(shared.queries, block.rows, [&](int row) { return queries + block.offset_of(row, stride); });
      TileLoader loader = {block, tables + contexts[block.span_index].pages_at, cache, overflow};
      produce(loader, shared);
    }
  } else {
    setmaxnreg_inc<CONSUMER_REGISTERS>();
    OnlineSoftmax softmax;
    softmax.resume(block, partials, output);
    if (SLICED || block.tiles > 0) {
      const auto own_queries = SmemDescriptor::of(shared.queries).at(warpgroup * BLOCK_M / CONSUMER_GROUPS, 0);
      consume(block, own_queries, scale, softmax, shared);
    }
    softmax.store(block, gates, stride, sinks, partials, output);
  }
}
