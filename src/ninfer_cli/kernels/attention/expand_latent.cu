// Multiplies one slice of a latent cache out into every head's keys and values, as pages for the prefill kernels.
//
// Parameters: KV_HEADS (all heads), HEAD_SIZE, KV (Bf16Kv), RING_PAGES (0), LATENT (its size), ROTATED, STAGES,
// K_UNROLL (of the two MMA steps in a stage).
// Grid: (heads * 2 planes, the slice's keys / BLOCK_KEYS, spans). A warp takes 16 keys, and all columns of a plane.
//
// Both matrices are dequantised. A head's `key_up` is [LATENT][PLAIN], and its `value_up` is [HEAD_SIZE][LATENT].

#include "attention/kv_cache.cuh"
#include "attention/slice.cuh"

constexpr int PLAIN = HEAD_SIZE - ROTATED;
constexpr int CACHED = LATENT + ROTATED;
constexpr int BLOCK_KEYS = THREADS / WARP * MMA_M;
constexpr int STAGE_K = 2 * MMA_K;
constexpr int K_STEPS = LATENT / STAGE_K;
static_assert(BLOCK_KEYS == 2 * PAGE_TOKENS && LATENT % STAGE_K == 0 && STAGES >= 2);

struct Stage {
  PaddedRow<STAGE_K> latents[BLOCK_KEYS];
  union {
    PaddedRow<PLAIN> key_up[STAGE_K];
    PaddedRow<STAGE_K> value_up[HEAD_SIZE];
  };
};
static_assert(sizeof(Stage[STAGES]) <= SHARED_BYTES);

template <int PLANE>
struct Expansion {
  static constexpr int FRAGMENTS = (PLANE == KEYS_PLANE ? PLAIN : HEAD_SIZE) / MMA_N;

  const operand* first_page;
  const operand* second_page;
  int valid;  // keys
  const operand* matrix;
  int stride;

  __device__ const operand* cached(int key) const {
    return (key < PAGE_TOKENS ? first_page : second_page) + key % PAGE_TOKENS * CACHED;
  }

  __device__ void load_async(Stage& stage, int step) const {
    if (const int k = step * STAGE_K; step < K_STEPS) {
      cp_async_rows(stage.latents, valid, [&](int key) { return cached(key) + k; });
      if constexpr (PLANE == KEYS_PLANE) {
        cp_async_rows(stage.key_up, STAGE_K, [&](int row) { return matrix + (k + row) * stride; });
      } else {
        cp_async_rows(stage.value_up, HEAD_SIZE, [&](int row) { return matrix + row * stride + k; });
      }
    }
    cp_async_commit();
  }

  __device__ void multiply(float (&sums)[FRAGMENTS][4]) const {
    auto& pipeline = shared_memory<Stage[STAGES]>();
#pragma unroll 1
    for (int step = 0; step < STAGES - 1; ++step) {
      load_async(pipeline[step], step);
    }
#pragma unroll 1
    for (u32 step = 0; step < K_STEPS; ++step) {
      cp_async_wait<STAGES - 2>();
      __syncthreads();
      load_async(pipeline[(step + STAGES - 1) % STAGES], step + STAGES - 1);
      const Stage& stage = pipeline[step % STAGES];
#pragma unroll K_UNROLL
      for (int k = 0; k < STAGE_K; k += MMA_K) {
        u32 latents[4];
        load_a_fragment(latents, stage.latents + warp_index() * MMA_M, k);
        if constexpr (PLANE == KEYS_PLANE) {
          mma_nn(sums, latents, stage.key_up + k);
        } else {
          mma_nt(sums, latents, stage.value_up, k);
        }
      }
    }
  }

  // `page` is the one that has the warp's keys. The rotated columns of a key are the same for all heads.
  __device__ void run(Bf16Kv::Page& page) const {
    float sums[FRAGMENTS][4] = {};
    multiply(sums);
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int key = warp_index() * MMA_M + side * MMA_M / 2 + lane_index() / QUAD;
      if (key < valid) {
        const int column = lane_index() % QUAD * 2;
        operand* row = page.planes[PLANE][key % PAGE_TOKENS] + column;
#pragma unroll
        for (int i = 0; i < FRAGMENTS; ++i) {
          store_as(row + i * MMA_N, pack_operands(sums[i][2 * side], sums[i][2 * side + 1]));
        }
#pragma unroll
        for (int i = 0; PLANE == KEYS_PLANE && i < ROTATED; i += MMA_N) {
          store_as(row + PLAIN + i, load_as<u32>(cached(key) + LATENT + column + i));
        }
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    attention_expand_latent(const Span* spans, const Context* contexts, const int* tables, const operand* cache,
                            int slice_index, int slice_pages, const operand* key_up, int key_stride,
                            const operand* value_up, int value_stride, Bf16Kv::Page* buffer) {
  pdl_launch_dependents();
  const Slice slice = {slice_index, slice_pages};
  const Span span = spans[blockIdx.z];
  const int head = blockIdx.x / 2;
  const int first_key = slice.first_key() + blockIdx.y * BLOCK_KEYS;
  const int valid = min(min(span.start + span.tokens, slice.end_key()) - first_key, BLOCK_KEYS);
  pdl_wait();
  if (valid <= 0) {
    return;
  }
  const int* pages = tables + contexts[blockIdx.z].pages_at + first_key / PAGE_TOKENS;
  const operand* first_page = cache + u64(pages[0]) * PAGE_TOKENS * CACHED;
  const operand* second_page = cache + u64(pages[valid > PAGE_TOKENS]) * PAGE_TOKENS * CACHED;
  const int own_key = first_key + min(warp_index() * MMA_M, valid - 1);
  Bf16Kv::Page& page = buffer[page_index(slice.page_of(blockIdx.z, own_key), head)];
  if (blockIdx.x % 2 == KEYS_PLANE) {
    Expansion<KEYS_PLANE>{first_page, second_page, valid, key_up + head * LATENT * key_stride, key_stride}.run(page);
  } else {
    const operand* matrix = value_up + head * HEAD_SIZE * value_stride;
    Expansion<VALUES_PLANE>{first_page, second_page, valid, matrix, value_stride}.run(page);
  }
}
