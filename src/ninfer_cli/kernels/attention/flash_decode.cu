// FlashAttention for a few rows over a long context: decode steps, verifying drafts, and short chunks over a quantised
// cache. Parameters and grid are as in attention/flash.cu, and KV may be any codec.
//
// The products are transposed. Keys and values are operand A, straight from the codec, and rows are the MMA's n, eight
// to a fragment. Warps divide a tile's keys for QK and the head's columns for PV, and pass the probabilities through
// shared memory. So each stored number is decoded once, however many rows there are.
//
// A row's arithmetic depends neither on BLOCK_M nor on the other rows, so a token gets the same bits alone and among
// drafts.

#include "attention/pipeline.cuh"
#include "common/hadamard.cuh"

constexpr int WARPS = THREADS / WARP;
constexpr int ROW_FRAGMENTS = BLOCK_M / MMA_N;
constexpr int PATCHES = ceil_div(HEAD_SIZE, PATCH);
// In PV, the warps for which a small head has no columns divide the keys as well.
constexpr int COLUMN_WARPS = PATCHES <= 2 || WARPS == 2 ? 2 : PATCHES <= 4 || WARPS == 4 ? 4 : 8;
constexpr int KEY_WARPS = WARPS / COLUMN_WARPS;
constexpr int WARP_PATCHES = ceil_div(PATCHES, COLUMN_WARPS);
constexpr int WARP_KEYS = BLOCK_N / KEY_WARPS;
// A row's scores are relative to a whole base-2 exponent, which rises only once one of them passes it by this much. So
// warps seldom have to agree on a new one, and rescaling is exact.
constexpr float HEADROOM = 8.0f;
static_assert(BLOCK_N == WARPS * MMA_M && WARP_KEYS % PATCH == 0 && BLOCK_M % MMA_N == 0 && !SLICED);

struct Shared {
  union {
    struct {
      PaddedRow<HEAD_SIZE> queries[BLOCK_M];
      Pipeline pipeline;
      uint2 probs[WARPS][ROW_FRAGMENTS][WARP];  // as B fragments
    } loop;
    struct {
      float outputs[KEY_WARPS][BLOCK_M][HEAD_SIZE + QUAD];
      float sums[BLOCK_M][WARPS];
    } results;
  };
  float tops[BLOCK_M][WARPS];  // the largest score among each warp's keys, and in the end each row's exponent
  int last_overflow;           // the latest tile in which a score passed the headroom
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Lane 4g + c has rows 2c and 2c + 1 (sides 0 and 1) of each fragment, and keys or columns g and g + 8.
using Fragments = float[ROW_FRAGMENTS][4];

__device__ inline int own_row(int fragment, int side) {
  return fragment * MMA_N + lane_index() % QUAD * 2 + side;
}

// Combines a value among the lanes that have the same rows.
template <class Combine>
__device__ inline float across_keys(float value, Combine combine) {
#pragma unroll
  for (int distance = QUAD; distance < WARP; distance *= 2) {
    value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
  }
  return value;
}

// The queries bypass cp.async, whose groups would make them wait for the whole pipeline.
__device__ inline void load_queries(const BlockInfo& block, const operand* queries, int stride, Shared& shared) {
  const int column = lane_index() * VECTOR;
#pragma unroll
  for (int first = 0; first < BLOCK_M; first += WARPS) {
    const int row = first + warp_index();
    if (column < HEAD_SIZE && (BLOCK_M % WARPS == 0 || row < BLOCK_M)) {
      const uint4 values = load_global_or_zero(queries + block.offset_of(row, stride) + column, row < block.rows);
      store_as(&shared.loop.queries[row][column], values);
    }
  }
}

// Scores the warp's 16 keys of a tile.
__device__ inline void score(Fragments& scores, const BlockInfo& block, const KvTile& tile, int tile_key,
                             const Shared& shared) {
  const int lane = lane_index();
  const int first = warp_index() * MMA_M;
  u32 queries[ROW_FRAGMENTS][4];
  KV::visit_keys(tile[first / PART_KEYS], first % PART_KEYS, [&](int column, const u32(&keys)[4]) {
    const int step = column / MMA_K % 2;
#pragma unroll
    for (int i = 0; i < ROW_FRAGMENTS; ++i) {
      if (step == 0) {
        ldmatrix_x4(queries[i], &shared.loop.queries[i * MMA_N + lane % 8][within_head(column + lane / 8 * VECTOR)]);
      }
      mma(scores[i], keys, queries[i][2 * step], queries[i][2 * step + 1]);
    }
  });
  if (WINDOW || tile_key + BLOCK_N > block.span.start) {
#pragma unroll
    for (int i = 0; i < 4 * ROW_FRAGMENTS; ++i) {
      const int key = tile_key + first + lane / QUAD + i / 2 % 2 * MMA_N;
      float& own = scores[i / 4][i % 4];
      own = key >= block.keys || block.hides(key, block.position_of(own_row(i / 4, i % 2))) ? minus_infinity() : own;
    }
  }
}

// A lane's part of the online softmax.
struct Softmax {
  Fragments outputs[WARP_PATCHES][PATCH / MMA_M] = {};
  float exponents[ROW_FRAGMENTS][2];  // the same in all warps
  float sums[ROW_FRAGMENTS][2] = {};  // of this lane's keys only
  u32 probs[ROW_FRAGMENTS][2];        // of its two keys in the current tile

  __device__ Softmax() {
#pragma unroll
    for (int i = 0; i < ROW_FRAGMENTS; ++i) {
      exponents[i][0] = exponents[i][1] = MIN_SCORE;
    }
  }

  // Shares the warp's unnormalised probabilities, and returns whether one of the lane's passes the headroom.
  __device__ bool exponentiate(const Fragments& scores, float scale, Shared& shared) {
    float top = 0.0f;
#pragma unroll
    for (int i = 0; i < ROW_FRAGMENTS; ++i) {
#pragma unroll
      for (int key = 0; key < 2; ++key) {
        const float low = fmaf(scores[i][2 * key], scale, -exponents[i][0]);
        const float high = fmaf(scores[i][2 * key + 1], scale, -exponents[i][1]);
        top = fmaxf(top, fmaxf(low, high));
        probs[i][key] = pack_operands(fast_exp2(low), fast_exp2(high));
      }
      shared.loop.probs[warp_index()][i][lane_index()] =
          make_uint2(movmatrix_trans(probs[i][0]), movmatrix_trans(probs[i][1]));
    }
    return top > HEADROOM;
  }

  // The block raises the exponent of each row that has passed the headroom.
  __device__ void raise(const Fragments& scores, float scale, Shared& shared) {
#pragma unroll
    for (int i = 0; i < 2 * ROW_FRAGMENTS; ++i) {
      const float top = across_keys(fmaxf(scores[i / 2][i % 2], scores[i / 2][2 + i % 2]), Max{});
      if (lane_index() < QUAD) {
        shared.tops[own_row(i / 2, i % 2)][warp_index()] = top;
      }
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 2 * ROW_FRAGMENTS; ++i) {
      float top = minus_infinity();
#pragma unroll
      for (const float each : shared.tops[own_row(i / 2, i % 2)]) {
        top = fmaxf(top, each);
      }
      float& exponent = exponents[i / 2][i % 2];
      const float raised = fmaf(top, scale, -exponent) > HEADROOM ? floorf(top * scale) : exponent;
      const float rescale = fast_exp2(exponent - raised);
      exponent = raised;
      sums[i / 2][i % 2] *= rescale;
#pragma unroll
      for (int j = 0; j < 4 * WARP_PATCHES; ++j) {
        outputs[j / 4][j / 2 % 2][i / 2][j % 2 * 2 + i % 2] *= rescale;
      }
    }
  }

  // Adds a tile's values, and the probabilities as they were rounded. Its rows from `valid` on count as zeros.
  __device__ void accumulate(const KvTile& tile, int valid, const Shared& shared) {
#pragma unroll
    for (int i = 0; i < ROW_FRAGMENTS; ++i) {
      const float2 early = unpack_operands(probs[i][0]);
      const float2 late = unpack_operands(probs[i][1]);
      sums[i][0] += early.x + late.x;
      sums[i][1] += early.y + late.y;
    }
#pragma unroll
    for (int i = 0; i < WARP_KEYS / PATCH * WARP_PATCHES; ++i) {
      const u32 key = (KEY_WARPS > 1 ? warp_index() / COLUMN_WARPS * WARP_KEYS : 0) + i / WARP_PATCHES * PATCH;
      const int part = key / PART_KEYS;
      ValuePatch values;
      KV::load_values(values, tile[part], key % PART_KEYS, first_column(i % WARP_PATCHES), valid - part * PART_KEYS);
      multiply(outputs[i % WARP_PATCHES], values, shared.loop.probs + key / MMA_K);
    }
  }

  // Leaves the warp's results in shared memory, which the loop must have finished with.
  __device__ void share(Shared& shared) const {
#pragma unroll
    for (int i = 0; i < 2 * ROW_FRAGMENTS; ++i) {
      const int row = own_row(i / 2, i % 2);
      const float sum = across_keys(sums[i / 2][i % 2], Sum{});
      if (lane_index() < QUAD) {
        shared.results.sums[row][warp_index()] = sum;
        shared.tops[row][warp_index()] = exponents[i / 2][i % 2];
      }
#pragma unroll
      for (int j = 0; j < 4 * WARP_PATCHES; ++j) {
        const int column = first_column(j / 4) + j % 4 * MMA_N + lane_index() / QUAD;
        if (column < HEAD_SIZE) {
          shared.results.outputs[warp_index() / COLUMN_WARPS][row][column] =
              outputs[j / 4][j / 2 % 2][i / 2][j % 2 * 2 + i % 2];
        }
      }
    }
  }

 private:
  __device__ static int first_column(int patch) {
    return (warp_index() % COLUMN_WARPS * WARP_PATCHES + patch) * PATCH;
  }

  __device__ static void multiply(Fragments (&sums)[PATCH / MMA_M], const ValuePatch& values,
                                  const uint2 (*probs)[ROW_FRAGMENTS][WARP]) {
#pragma unroll
    for (int step = 0; step < PATCH / MMA_K; ++step) {
      const auto& early = values[2 * step];
      const auto& late = values[2 * step + 1];
#pragma unroll
      for (int i = 0; i < ROW_FRAGMENTS; ++i) {
        const uint2 weights = probs[step][i][lane_index()];
#pragma unroll
        for (int half = 0; half < PATCH / MMA_M; ++half) {
          const u32 fragment[4] = {early[2 * half], early[2 * half + 1], late[2 * half], late[2 * half + 1]};
          mma(sums[half][i], fragment, weights.x, weights.y);
        }
      }
    }
  }
};

// Stores the block's rows: as partial results under split-KV, and otherwise normalised and gated. A warp takes a row at
// a time, and a lane eight values of it.
__device__ inline void store_rows(const BlockInfo& block, const bf16* gates, int stride, const float* sinks,
                                  Partial* partials, bf16* output, const Shared& shared) {
  const int column = within_head(lane_index() * VECTOR);
  const bool writes = lane_index() * VECTOR < HEAD_SIZE;
#pragma unroll 2
  for (int row = warp_index(); row < block.rows; row += WARPS) {
    Vector values = {};
#pragma unroll
    for (const auto& outputs : shared.results.outputs) {
      values = values + Vector::load(&outputs[row][column]);
    }
    float sum = 0.0f;
#pragma unroll
    for (const float each : shared.results.sums[row]) {
      sum += each;
    }
    if constexpr (ROTATED_VALUES) {
      values = hadamard<HEAD_SIZE>(values);  // it is linear, so partial results can be merged afterwards
    }
    if (block.splits > 1 && writes) {
      Partial& partial = block.partial_of(row, partials);
      values.store(partial.values + column);
      partial.row_max = shared.tops[row][0];
      partial.sum = sum;
    } else if (writes) {
      values = values * (1.0f / (sum + sink_weight(sinks, block.head_of(row), shared.tops[row][0])));
      if constexpr (GATED) {
        values = values * Vector::load(gates + block.offset_of(row, stride) + column).map(sigmoid);
      }
      values.store(output + block.offset_of(row, HEADS * HEAD_SIZE) + column);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    attention_flash_decode(const Span* spans, const Context* contexts, int extra_splits, int longest, const int* tables,
                           const operand* queries, const bf16* gates, int stride, const KV::Page* cache, float scale,
                           Partial* partials, bf16* output, int slice_index, int slice_pages, const float* sinks,
                           const KV::Page* overflow) {
  pdl_launch_dependents();
  Shared& shared = shared_memory<Shared>();
  const BlockInfo block = {{contexts, extra_splits, longest}, spans, {slice_index, slice_pages}};
  TileLoader loader = {block, tables + contexts[block.span_index].pages_at, cache, overflow};
  if (block.is_empty() || block.tiles <= 0) {
    pdl_wait();
    if (!block.is_empty() && threadIdx.x < block.rows) {
      Partial& partial = block.partial_of(threadIdx.x, partials);
      partial.row_max = MIN_SCORE;
      partial.sum = 0.0f;
    }
    return;
  }
  if (threadIdx.x == 0) {
    shared.last_overflow = -1;
  }
  shared.loop.pipeline.start(loader);
  load_queries(block, queries, stride, shared);

  Softmax softmax;
#pragma unroll 1
  for (int tile = 0; tile < block.tiles; ++tile) {
    const int first_key = block.first_key_of(tile);
    Fragments scores = {};
    score(scores, block, shared.loop.pipeline.acquire(loader, 2 * tile), first_key, shared);
    if (__any_sync(ALL_LANES, softmax.exponentiate(scores, scale, shared)) && lane_index() == 0) {
      atomicMax(&shared.last_overflow, tile);
    }
    const KvTile& values = shared.loop.pipeline.acquire(loader, 2 * tile + 1);
    if (shared.last_overflow == tile) {
      softmax.raise(scores, scale, shared);
      softmax.exponentiate(scores, scale, shared);
      __syncthreads();
    }
    softmax.accumulate(values, block.keys - first_key, shared);
  }
  __syncthreads();
  softmax.share(shared);
  __syncthreads();
  store_rows(block, gates, stride, sinks, partials, output, shared);
}
