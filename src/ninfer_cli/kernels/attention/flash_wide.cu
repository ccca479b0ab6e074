// Causal FlashAttention for heads whose outputs do not fit one warp's registers, and for latent attention.
//
// Parameters: those of attention/flash.cu, with HEAD_SIZE the size of a value; and ROTATED and PLAIN, which are 0
// unless the cache is a latent's. Then it has one plane, whose rows are a value and ROTATED more columns of the key.
// Grid: (KV heads, row blocks, splits).
//
// COLUMN_WARPS warps share 16 rows, and divide the columns of their queries and outputs, which stay in registers. They
// add up their scores through shared memory, and each does the whole softmax.

#include "attention/kv_cache.cuh"
#include "attention/softmax.cuh"
#include "common/rope.cuh"

constexpr bool LATENT = ROTATED > 0;
constexpr int PLANES = LATENT ? 1 : 2;
constexpr int KEY_SIZE = HEAD_SIZE + ROTATED;
constexpr int STEPS = WARP_COLUMNS / MMA_K;
constexpr int ROTATED_STEPS = ceil_div(ROTATED, COLUMN_WARPS * MMA_K);
static_assert(CAUSAL && !WINDOW && !SLICED && PARTS == 1 && WARP_COLUMNS % MMA_K == 0);

using Page = operand[PLANES][PAGE_TOKENS][KEY_SIZE];
using KvTile = PaddedRow<KEY_SIZE>[PLANES][BLOCK_N];
using Scores = float[SCORE_FRAGMENTS][4];

struct Shared {
  KvTile pipeline[STAGES];
  float4 scores[THREADS / WARP][SCORE_FRAGMENTS][WARP];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Copies tiles in order, a row with each warp. It looks each tile's page up a turn ahead.
struct Loader {
  static constexpr int ROUNDS = ceil_div(KEY_SIZE, WARP * VECTOR);

  const BlockInfo& block;
  const int* page_table;
  const Page* cache;
  int tile = 0;
  int page = page_of(0);

  __device__ int page_of(int index) const {
    return page_table[min(block.first_key_of(index), block.keys - 1) / PAGE_TOKENS];
  }

  __device__ void load_async(Shared& shared) {
    if (tile < block.tiles) {
      const int first_key = block.first_key_of(tile);
      const Page& source = cache[page_index(page, block.kv_head)];
      KvTile& target = shared.pipeline[u32(tile) % STAGES];
#pragma unroll 2
      for (int row = warp_index(); row < BLOCK_N; row += THREADS / WARP) {
#pragma unroll
        for (int i = 0; i < PLANES * ROUNDS; ++i) {
          const int column = (i / PLANES * WARP + lane_index()) * VECTOR;
          if (column < KEY_SIZE) {
            cp_async_zfill(&target[i % PLANES][row][column], &source[i % PLANES][first_key % PAGE_TOKENS + row][column],
                           first_key + row < block.keys);
          }
        }
      }
    }
    cp_async_commit();
    page = page_of(++tile);
  }
};

// The warp's columns of its rows, as A fragments. Register i has row side i % 2, and a pair of neighbouring columns.
struct Queries {
  const BlockInfo& block;
  u32 fragments[STEPS + ROTATED_STEPS][4];
  PairRotation rotations[LATENT ? ROTATED_STEPS : 1][4];

  __device__ static int column_of(int step) {
    const int rotated = (warp_index() % COLUMN_WARPS * ROTATED_STEPS + step - STEPS) * MMA_K;
    return step < STEPS ? warp_column() + step * MMA_K : HEAD_SIZE + rotated;
  }

  // These two keep a register within the key and the block.
  __device__ static int column_of(int step, int i) {
    return min(column_of(step) + i / 2 * MMA_N + lane_index() % QUAD * 2, KEY_SIZE - 2);
  }

  __device__ int row_of(int i) const {
    return min(own_row(i % 2), block.rows - 1);
  }

  __device__ void find_rotations(const Token* tokens, const float* frequencies, const int* axes, float amplitude) {
#pragma unroll
    for (int i = 0; i < 4 * ROTATED_STEPS; ++i) {
      const Token& token = tokens[block.span.first_row + block.token_of(row_of(i))];
      const int pair = (column_of(STEPS + i / 4, i % 4) - HEAD_SIZE) / 2;
      rotations[i / 4][i % 4] = PairRotation::by(token.positions[axes[pair]] * frequencies[pair], amplitude);
    }
  }

  // A latent's `queries` are bf16, and its rotated columns come from `heads`: each PLAIN values and then those.
  __device__ void load(const u16* queries, int stride, const bf16* heads, int heads_stride) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = row_of(i);
      const u16* own = queries + block.offset_of(row, stride) + column_of(0, i);
#pragma unroll
      for (int step = 0; step < STEPS; ++step) {
        const u32 pair = load_as<u32>(own + step * MMA_K);
        fragments[step][i] = LATENT && !OPERANDS_ARE_BF16 ? pack_operands(low_of(pair), high_of(pair)) : pair;
      }
      const u64 token = block.span.first_row + block.token_of(row);
      const bf16* rotated = heads + token * heads_stride + block.head_of(row) * (PLAIN + ROTATED) + PLAIN;
#pragma unroll
      for (int step = STEPS; step < STEPS + ROTATED_STEPS; ++step) {
        fragments[step][i] = rotations[step - STEPS][i].apply(load_as<u32>(rotated + column_of(step, i) - HEAD_SIZE));
      }
    }
  }

  __device__ void score(Scores& scores, const PaddedRow<KEY_SIZE>* keys) const {
#pragma unroll
    for (int step = 0; step < STEPS + ROTATED_STEPS; ++step) {
      if (step < STEPS || ROTATED % (COLUMN_WARPS * MMA_K) == 0 || column_of(step) < KEY_SIZE) {
        mma_nt(scores, fragments[step], keys, column_of(step));
      }
    }
  }
};

// Every warp adds in the same order, so that they agree on each bit of the softmax.
__device__ inline void add_up(Scores& scores, Shared& shared) {
#pragma unroll
  for (int i = 0; i < SCORE_FRAGMENTS; ++i) {
    shared.scores[warp_index()][i][lane_index()] = make_float4(scores[i][0], scores[i][1], scores[i][2], scores[i][3]);
  }
  __syncthreads();
#pragma unroll
  for (int warp = 0; warp < COLUMN_WARPS; ++warp) {
#pragma unroll
    for (int i = 0; i < SCORE_FRAGMENTS; ++i) {
      const float4 part = shared.scores[warp_index() / COLUMN_WARPS * COLUMN_WARPS + warp][i][lane_index()];
      const float values[4] = {part.x, part.y, part.z, part.w};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        scores[i][j] = warp ? scores[i][j] + values[j] : values[j];
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    attention_flash_wide(const Span* spans, const Context* contexts, int extra_splits, int longest, const int* tables,
                         const u16* queries, const bf16* gates, int stride, const Page* cache, float scale,
                         Partial* partials, bf16* output, int slice_index, int slice_pages, const float* sinks,
                         const bf16* heads, int heads_stride, const Token* tokens, const float* frequencies,
                         const int* axes, float amplitude) {
  pdl_launch_dependents();
  Shared& shared = shared_memory<Shared>();
  const BlockInfo block = {{contexts, extra_splits, longest}, spans, {slice_index, slice_pages}};
  if (block.is_empty()) {
    pdl_wait();
    return;
  }
  Loader loader = {block, tables + contexts[block.span_index].pages_at, cache};
  Queries own = {block};
  own.find_rotations(tokens, frequencies, axes, amplitude);
  if (block.first_key_of(min(STAGES - 1, block.tiles) - 1) + BLOCK_N > block.span.start) {
    pdl_wait();  // only tiles from earlier passes may load before it
  }
#pragma unroll 1
  for (int stage = 0; stage < STAGES - 1; ++stage) {
    loader.load_async(shared);
  }
  pdl_wait();
  own.load(queries, stride, heads, heads_stride);

  OnlineSoftmax softmax;
#pragma unroll 1
  for (int tile = 0; tile < block.tiles; ++tile) {
    if constexpr (STAGES == 1) {  // the barrier comes before the load, and after it too
      __syncthreads();
      loader.load_async(shared);
    }
    cp_async_wait<(STAGES > 1 ? STAGES - 2 : 0)>();
    __syncthreads();
    if constexpr (STAGES > 1) {
      loader.load_async(shared);
    }
    const KvTile& planes = shared.pipeline[u32(tile) % STAGES];
    Scores scores = {};
    own.score(scores, planes[KEYS_PLANE]);
    add_up(scores, shared);
    mask(scores, block, block.first_key_of(tile));
    softmax.exponentiate(scores, scale,
                         [&](int side, float top) { softmax.rescale_outputs(side, softmax.update_max(side, top)); });
#pragma unroll
    for (int i = 0; i < SCORE_FRAGMENTS; i += 2) {
      u32 probs[4];
      to_a_fragment(probs, scores[i], scores[i + 1]);
      mma_nn(softmax.outputs, probs, planes[PLANES - 1] + i * MMA_N, warp_column());
    }
  }
  softmax.store(block, gates, stride, sinks, partials, output);
}
