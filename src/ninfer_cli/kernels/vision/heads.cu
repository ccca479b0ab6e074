// Prepares a patch for attention/flash.cu: adds the biases, applies 2D RoPE to queries and keys, and pads each head
// with zeros from UNPADDED_SIZE to HEAD_SIZE, a size that the tensor cores take.
//
// Parameters: MERGE, HEADS, HEAD_SIZE, UNPADDED_SIZE, PART_STRIDE (the columns from queries to keys, and on to values).
// Grid: (patches). Keys and values fill pages 0, 1, 2, ... of a cache. `columns` counts tokens.

#include "kv/bf16.cuh"
#include "common/rope.cuh"
#include "vision/common.cuh"

constexpr int WIDTH = HEADS * UNPADDED_SIZE;
constexpr int PAIRS = UNPADDED_SIZE / 2;
constexpr int AXIS_PAIRS = PAIRS / 2;
constexpr int HEAD_VECTORS = HEAD_SIZE / VECTOR;
enum Part { QUERIES, KEYS, VALUES, PARTS };
static_assert(UNPADDED_SIZE % VECTOR == 0 && PAIRS <= THREADS);

struct __align__(16) Shared {
  float parts[PARTS][WIDTH];
  float sines[PAIRS];
  float cosines[PAIRS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

__device__ inline float rotated(const Shared& shared, const float* head, int at) {
  const int pair = at % PAIRS;
  const float partner = at < PAIRS ? -head[at + PAIRS] : head[pair];
  return fmaf(partner, shared.sines[pair], head[at] * shared.cosines[pair]);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    vision_heads(const bf16* inputs, int stride, const float* bias, const float* frequencies, int columns,
                 float query_factor, operand* queries, Bf16Kv::Page* cache) {
  pdl_launch_dependents();
  pdl_wait();
  Shared& shared = shared_memory<Shared>();
  const u64 index = blockIdx.x;

  if (const int pair = threadIdx.x; pair < PAIRS) {
    const Patch patch = Patch::at(index, columns);
    const float angle = (pair < AXIS_PAIRS ? patch.row : patch.column) * frequencies[pair % AXIS_PAIRS];
    rope_sincos(angle, shared.sines[pair], shared.cosines[pair]);
  }
  for (int at = threadIdx.x * VECTOR; at < PARTS * WIDTH; at += THREADS * VECTOR) {
    const Vector values = Vector::load(inputs + index * stride + at / WIDTH * PART_STRIDE + at % WIDTH);
    (values + Vector::load(bias + at)).store(&shared.parts[at / WIDTH][at % WIDTH]);
  }
  __syncthreads();

  for (int vector = threadIdx.x; vector < PARTS * HEADS * HEAD_VECTORS; vector += THREADS) {
    const int part = vector / (HEADS * HEAD_VECTORS);
    const int head = vector / HEAD_VECTORS % HEADS;
    const int first = vector % HEAD_VECTORS * VECTOR;
    const float* source = shared.parts[part] + head * UNPADDED_SIZE;
    Vector values = {};
    if (first < UNPADDED_SIZE) {
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) {
        values.at[i] = part == VALUES ? source[first + i] : rotated(shared, source, first + i);
      }
    }
    if (part == QUERIES) {
      store_as(queries + (index * HEADS + head) * HEAD_SIZE + first, (values * query_factor).operands());
    } else {
      Bf16Kv::Page& page = cache[index / PAGE_TOKENS * HEADS + head];
      store_as(&page.planes[part == KEYS ? KEYS_PLANE : VALUES_PLANE][index % PAGE_TOKENS][first], values.operands());
    }
  }
}
