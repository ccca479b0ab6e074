// As attention/prepare.cu, for heads of up to twice its size that are rotated whole, over unquantised KV in pages.
//
// Parameters: HEADS, KV_HEADS, HEAD_SIZE, NORMED, VALUES_NORMED, WARP_HEADS.
// Grid: (tokens, heads / (warps * WARP_HEADS)). A warp takes a head at a time, and a lane eight of RoPE's pairs.

#include "common/pass.cuh"
#include "common/rope.cuh"

constexpr int HALF = HEAD_SIZE / 2;
static_assert(HALF <= WARP * VECTOR && HALF % VECTOR == 0);

using Page = operand[KV_HEADS][2][PAGE_TOKENS][HEAD_SIZE];

// A lane's part of a head.
struct Halves {
  Vector first;
  Vector second;

  __device__ static bool used() {
    return lane_index() * VECTOR < HALF;
  }

  template <class Value>
  __device__ static Halves load(const Value* head) {
    const Value* own = head + lane_index() * VECTOR;
    return used() ? Halves{Vector::load(own), Vector::load(own + HALF)} : Halves{};
  }

  __device__ void store(operand* head) const {
    if (used()) {
      store_as(head + lane_index() * VECTOR, first.operands());
      store_as(head + lane_index() * VECTOR + HALF, second.operands());
    }
  }

  __device__ Halves normalised(const Halves& factor, float eps) const {
    const float scale = rsqrtf(warp_sum(first.sum_of_squares() + second.sum_of_squares()) / HEAD_SIZE + eps);
    return {first * scale * factor.first, second * scale * factor.second};
  }
};

extern "C" __global__ void __launch_bounds__(THREADS)
    attention_prepare_wide(const Token* tokens, bf16* queries, const bf16* keys, const bf16* values, int stride,
                           const float* frequencies, const int* axes, const float* query_norm, const float* key_norm,
                           const float* value_norm, float eps, float amplitude, Page* cache) {
  pdl_launch_dependents();
  const Token& token = tokens[blockIdx.x];
  Vector sines;
  Vector cosines;
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) {
    const int pair = min(lane_index() * VECTOR + i, HALF - 1);
    rope_sincos(token.positions[axes[pair]] * frequencies[pair], sines.at[i], cosines.at[i]);
  }
  sines = sines * amplitude;
  cosines = cosines * amplitude;
  Page& page = cache[token.cache_row / PAGE_TOKENS];
  const int offset = token.cache_row % PAGE_TOKENS;
  pdl_wait();

  const u64 row = u64(blockIdx.x) * stride;
  const int first_head = (blockIdx.y * (THREADS / WARP) + warp_index()) * WARP_HEADS;
  for (int head = first_head; head < min(first_head + WARP_HEADS, HEADS + KV_HEADS); ++head) {
    const bool is_query = head < HEADS;
    const int kv_head = head - HEADS;
    Halves x = Halves::load(is_query ? queries + row + head * HEAD_SIZE : keys + row + kv_head * HEAD_SIZE);
    if (!is_query) {
      const Halves value = Halves::load(values + row + kv_head * HEAD_SIZE);
      (VALUES_NORMED ? value.normalised(Halves::load(value_norm), eps) : value).store(page[kv_head][1][offset]);
    }
    if constexpr (NORMED) {
      x = x.normalised(Halves::load(is_query ? query_norm : key_norm), eps);
    }
    const Halves rotated = {x.first * cosines + x.second * sines * -1.0f, x.second * cosines + x.first * sines};
    rotated.store(is_query ? queries + row + head * HEAD_SIZE : page[kv_head][0][offset]);
  }
}
