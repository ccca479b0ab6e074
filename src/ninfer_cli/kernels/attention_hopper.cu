// Causal prefill attention over unquantised pages, on Hopper's wgmma. Its parameters and grid are those of attention.cu.
//
// Step i multiplies the weights of tile i - 1 by their values, and the queries by the keys of tile i. The block's two
// warpgroups meet at different points of a step, so that one's products run while the other is in its softmax.

#include "arch/ptx/warpgroups.cuh"
#include "attention_block.cuh"
#include "kv_cache.cuh"

constexpr int SLABS = HEAD_SIZE / SLAB_COLUMNS;
constexpr int SLAB_RUNS = SLAB_COLUMNS / VECTOR;
constexpr int SLAB_FRAGMENTS = SLAB_COLUMNS / MMA_COLUMNS;
constexpr int ROUND_ROWS = THREADS / SLAB_RUNS;
constexpr int KEY_STEPS = KEYS / MMA_DEPTH;
static_assert(THREADS == 2 * WARPGROUP && KEYS == PAGE_TOKENS && KEY_WARPS == 1 && CAUSAL && !WINDOW && !KV::CODED);

struct Stage {
  Slab<KEYS> keys[SLABS];
  Slab<KEYS> values[SLABS];
};

struct Shared {
  Slab<BLOCK_ROWS> queries[SLABS];
  Stage stages[2];
};
static_assert(sizeof(Shared) + SWIZZLE_BYTES <= SHARED_BYTES);

// Rows from `valid` on become zeros.
template <int ROWS, class Source>
__device__ inline void request_slabs(Slab<ROWS> (&slabs)[SLABS], int valid, Source source) {
  const int index = threadIdx.x % SLAB_RUNS;
#pragma unroll
  for (int first = 0; first < ROWS; first += ROUND_ROWS) {
    const int row = first + threadIdx.x / SLAB_RUNS;
    const operand* run = source(row) + index * VECTOR;
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {
      copy_async_or_zero(slabs[slab].run(row, index), run + slab * SLAB_COLUMNS, row < valid);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    attention_hopper(const Span* spans, const Reach* reaches, int extra_parts, int longest, const int* tables,
                     const operand* queries, const bf16* gates, int stride, const KV::Page* cache, float scale,
                     Partial* partials, bf16* output) {
  release_next_kernel();
  u8* unaligned = &shared_memory<u8>();
  Shared& shared = *reinterpret_cast<Shared*>(unaligned + -shared_address(unaligned) % SWIZZLE_BYTES);
  const Task task = {{reaches, extra_parts, longest}, spans};
  const int* own_pages = tables + reaches[task.span_index].pages_at;
  wait_for_previous_kernel();
  if (task.is_empty()) {
    return;
  }

  // A page's number is looked up a step before it is needed. The first step has no values, and the last no keys.
  auto page_of = [&](int tile) { return tile < task.tiles ? own_pages[task.first_key_of(tile) / PAGE_TOKENS] : 0; };
  int values_page = 0;
  int keys_page = page_of(0);
  auto request = [&](int step) {
    auto plane = [&](Slab<KEYS>(&slabs)[SLABS], int page, int which, int tile) {
      const int valid = tile >= 0 && tile < task.tiles ? task.keys - task.first_key_of(tile) : 0;
      const operand* first = cache[page_index(page, task.kv_head)].planes[which][0];
      request_slabs(slabs, valid, [&](int row) { return first + row * HEAD_SIZE; });
    };
    if (step <= task.tiles) {
      plane(shared.stages[step % 2].keys, keys_page, KEYS_PLANE, step);
      plane(shared.stages[step % 2].values, values_page, VALUES_PLANE, step - 1);
      commit_copies();
      values_page = keys_page;
      keys_page = page_of(step + 1);
    }
  };
  auto meet = [] {
    wait_copies<0>();
    share_with_products<THREADS>();
  };

  const int warpgroup = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);  // which tells the compiler that it is uniform
  const bool leads = warpgroup == 0;
  const SlabPlace own_queries = SlabPlace::of(shared.queries).at(warpgroup * BLOCK_ROWS / 2, 0);
  request_slabs(shared.queries, task.rows, [&](int row) { return task.query_of(row, queries, stride); });
  request(0);
  if (!leads) {
    meet();
    request(1);
  }

  Softmax softmax;
  u32 weights[KEY_STEPS][4] = {};
  float scores[SCORE_FRAGMENTS][4] = {};
#pragma unroll 1
  for (int step = 0;; ++step) {
    const SlabPlace keys = SlabPlace::of(shared.stages[step % 2].keys);
    const SlabPlace values = SlabPlace::of(shared.stages[step % 2].values);
    if (leads) {
      meet();
    }
    pin(softmax.outputs);
    pin(weights);
    begin_products();
#pragma unroll
    for (int i = 0; i < KEY_STEPS * SLABS; ++i) {
      const int slab = i % SLABS;
      const SlabPlace some_values = values.at(slab * KEYS + i / SLABS * MMA_DEPTH, 0);
      start_by_columns(softmax.outputs + slab * SLAB_FRAGMENTS, weights[i / SLABS], some_values);
      const int query_slab = i / KEY_STEPS;
      const int column = i % KEY_STEPS * MMA_DEPTH;
      start_by_rows(scores, own_queries.at(query_slab * BLOCK_ROWS, column), keys.at(query_slab * KEYS, column), i > 0);
    }
    commit_products();
    if (leads) {
      request(step + 1);
    }
    wait_products();
    pin(softmax.outputs);
    pin(scores);
    pin(weights);
    if (step == task.tiles) {
      break;
    }
    if (!leads) {
      meet();
      request(step + 2);
    }

    task.hide(scores, task.first_key_of(step));
    softmax.weigh(scores, scale);
#pragma unroll
    for (int i = 0; i < KEY_STEPS; ++i) {
      to_fragment(weights[i], scores[2 * i], scores[2 * i + 1]);
    }
  }
  task.store(softmax, gates, stride, partials, output);
}
