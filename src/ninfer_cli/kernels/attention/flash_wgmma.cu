// Causal prefill attention on Hopper's wgmma. Parameters and grid are as in attention/flash.cu.
//
// It is warp-specialised: one producer warpgroup copies, and two consumers compute. Key and value tiles alternate in a
// multistage pipeline: load 2i is the keys of tile i, and load 2i + 1 its values. A consumer issues QK of tile i
// together with PV of tile i - 1, and does the softmax of tile i while that PV is still running.
//
// Quantised planes land in CODE_STAGES further buffers, by TMA, and the producer dequantises them into the pipeline.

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
constexpr int CONSUMER_REGISTERS = KV::QUANTISED ? 224 : 232;
constexpr int PRODUCER_REGISTERS = KV::QUANTISED ? 56 : 40;
constexpr int CODE_STAGES = 2;
static_assert(THREADS == (CONSUMER_GROUPS + 1) * WARPGROUP && BLOCK_M == CONSUMER_GROUPS * WARPGROUP / WARP * MMA_M);
static_assert(BLOCK_N == PAGE_TOKENS && CAUSAL && STAGES >= 3);

using Scores = float[SCORE_FRAGMENTS][4];
using Probs = u32[KEY_STEPS][4];

template <class Codec, bool QUANTISED = Codec::QUANTISED>
struct CodeBuffers {};

template <class Codec>
struct __align__(VECTOR_BYTES) CodeBuffers<Codec, true> {
  typename Codec::StoredPlane planes[CODE_STAGES];
};

struct Shared {
  SwizzledTile<BLOCK_M> queries[SUBTILES];
  SwizzledTile<BLOCK_N> pipeline[STAGES][SUBTILES];
  Mbarrier full[STAGES];
  Mbarrier empty[STAGES];
  Mbarrier landed[CODE_STAGES];
  CodeBuffers<KV> codes;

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
template <class Codec>
__device__ inline void produce(TileLoader& loader, CodeBuffers<Codec, false>&, Shared& shared) {
  const BlockInfo& block = loader.block;
#pragma unroll 1
  for (int load = 0; load < 2 * block.tiles; ++load) {
    const typename Codec::Page& page = loader.page_of(load, 0);
    const operand* plane = page.planes[load % 2][0];
    cp_async_swizzled(shared.claim(load), block.keys - block.first_key_of(load / 2),
                      [&](int row) { return plane + row * HEAD_SIZE; });
    shared.full[load % STAGES].arrive_after_cp_async();
  }
  cp_async_commit();
  cp_async_wait<0>();
}

// Two threads share a row. Eight neighbouring ones have eight rows and start at different pieces, which keeps both
// their loads and their swizzled stores in different banks.
template <class Plane, class Codes>
__device__ inline void dequantise(SwizzledTile<BLOCK_N> (&subtiles)[SUBTILES], const Codes& codes, int valid) {
  const u32 row = threadIdx.x % BLOCK_N;
  const u32 first = threadIdx.x % WARPGROUP / BLOCK_N;
  constexpr int TOGETHER = Plane::FIELDS > 4 ? 1 : 2;  // as many pieces as the registers hold
#pragma unroll TOGETHER
  for (int i = 0; i < Plane::PIECES; i += WARPGROUP / BLOCK_N) {
    const u32 piece = first + i;
    if (Plane::PIECES > 1 || first == 0) {
      Plane::dequantise(codes, row, piece ^ row % SWIZZLE_ROWS % Plane::PIECES, valid, [&](u32 column, uint4 values) {
        *subtiles[column / SWIZZLE_COLUMNS].run(row, column / VECTOR % SUBTILE_RUNS) = values;
      });
    }
  }
}

template <class Codec>
__device__ inline void produce(TileLoader& loader, CodeBuffers<Codec, true>& buffers, Shared& shared) {
  const BlockInfo& block = loader.block;
  const bool fetches = threadIdx.x % WARPGROUP < WARP;
  auto fetch = [&](int load) {
    Codec::with_plane(loader.page_of(load, 0), load % 2, [&](auto, const auto& stored) {
      if (lane_index() == 0) {
        shared.landed[load % CODE_STAGES].arrive_expect_tx(sizeof(stored));
        shared.landed[load % CODE_STAGES].tma_load(&buffers.planes[load % CODE_STAGES], &stored, sizeof(stored));
      }
    });
  };
  for (int load = 0; fetches && load < min(CODE_STAGES, 2 * block.tiles); ++load) {
    fetch(load);
  }
  cp_async_commit();
  cp_async_wait<0>();
#pragma unroll 1
  for (int load = 0; load < 2 * block.tiles; ++load) {
    auto& subtiles = shared.claim(load);
    shared.landed[load % CODE_STAGES].wait(load / CODE_STAGES);
    Codec::with_plane(buffers.planes[load % CODE_STAGES], load % 2, [&](auto plane, const auto& codes) {
      dequantise<decltype(plane)>(subtiles, codes, block.keys - block.first_key_of(load / 2));
    });
    fence_proxy_async();
    shared.full[load % STAGES].arrive_as_warp();
    if (fetches && load + CODE_STAGES < 2 * block.tiles) {
      shared.acquire(load);  // then no warp still reads the codes
      fetch(load + CODE_STAGES);
    }
  }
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

  float unused[2];
  issue_qk(scores, queries, shared.acquire(0));
  wgmma_wait<0>();
  exponentiate(0, unused);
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
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      if (__any_sync(ALL_LANES, rescales[side] != 1.0f)) {
        softmax.rescale_outputs(side, rescales[side]);
      }
    }
    to_probs(probs, scores);
  }
  fence_proxy_async();
  issue_pv(softmax, probs, values);
  wait_pv(softmax, probs);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    attention_flash_wgmma(const Span* spans, const Context* contexts, int extra_splits, int longest, const int* tables,
                          const operand* queries, const bf16* gates, int stride, const KV::Page* cache, float scale,
                          Partial* partials, bf16* output, const float* sinks, const KV::Page* overflow) {
  pdl_launch_dependents();
  Shared& shared = swizzled_memory<Shared>();
  const BlockInfo block = {{contexts, extra_splits, longest}, spans};
  if (threadIdx.x < STAGES) {
    shared.full[threadIdx.x].init(KV::QUANTISED ? WARPGROUP / WARP : WARPGROUP);
    shared.empty[threadIdx.x].init(BLOCK_M / MMA_M);
  }
  if (threadIdx.x < CODE_STAGES) {
    shared.landed[threadIdx.x].init(1);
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
      produce(loader, shared.codes, shared);
    }
  } else {
    setmaxnreg_inc<CONSUMER_REGISTERS>();
    OnlineSoftmax softmax;
    if (block.tiles > 0) {
      const auto own_queries = SmemDescriptor::of(shared.queries).at(warpgroup * BLOCK_M / CONSUMER_GROUPS, 0);
      consume(block, own_queries, scale, softmax, shared);
    }
    softmax.store(block, gates, stride, sinks, partials, output);
  }
}
