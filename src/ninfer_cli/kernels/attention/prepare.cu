// Adds any biases, and applies the QK norm, RoPE and the codec's transform to queries and keys. Queries become operands
// in place, and keys and values are appended to the paged KV cache.
//
// Parameters: HEADS, KV_HEADS, HEAD_SIZE, KV, RING_PAGES, ROTATED, BY_INDEX (rotate by a token's index, not its M-RoPE
// positions), BIASED, NORMED, VALUES_NORMED, WARP_HEADS, FIRST_HEAD (HEADS to leave the queries out).
// Grid: (tokens, heads / (warps * WARP_HEADS)). A warp takes a head at a time, and a lane eight values of it.

#include "attention/kv_cache.cuh"
#include "common/rope.cuh"

constexpr int HEAD_LANES = HEAD_SIZE / VECTOR;
constexpr int HALF_LANES = ROTATED / 2 / VECTOR;  // a lane's partner in RoPE is this far away
static_assert(HEAD_LANES <= WARP && ROTATED % (2 * VECTOR) == 0);

__device__ inline Vector divided_by_rms(const Vector& x, float eps) {
  const float squares = warp_sum(lane_index() < HEAD_LANES ? x.sum_of_squares() : 0.0f);
  return x * rsqrtf(squares / HEAD_SIZE + eps);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    attention_prepare(const Token* tokens, bf16* queries, const bf16* keys, const bf16* values, int stride,
                      const float* frequencies, const int* axes, const float* query_norm, const float* key_norm,
                      float eps, float amplitude, const float* biases, KV::Page* cache, const float* value_norm,
                      KV::Page* overflow) {
  pdl_launch_dependents();
  const Token& token = tokens[blockIdx.x];
  int page = RING_PAGES ? ring_page(token.slot, token.index) : token.cache_row / PAGE_TOKENS;
  if (const int spare = RING_PAGES && overflow ? overflow_page(tokens, blockIdx.x) : IN_RING; spare != IN_RING) {
    cache = overflow;
    page = spare;
  }
  // A drafter's context has no queries, so it needs no overflow.
  const bool overwritten = RING_PAGES && !overflow && token.later >= RING_PAGES * PAGE_TOKENS;
  const int offset = token.cache_row % PAGE_TOKENS;
  const int lane = lane_index();
  const int column = min(lane, HEAD_LANES - 1) * VECTOR;
  const bool rotates = lane < 2 * HALF_LANES;
  const bool leads = lane < HALF_LANES;

  Vector sines;
  Vector cosines;
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) {
    const int pair = lane % HALF_LANES * VECTOR + i;
    const float angle = rotates ? (BY_INDEX ? token.index : token.positions[axes[pair]]) * frequencies[pair] : 0.0f;
    rope_sincos(leads ? -angle : angle, sines.at[i], cosines.at[i]);
  }
  sines = sines * amplitude;
  cosines = cosines * amplitude;
  const Vector query_factor = NORMED ? Vector::load(query_norm + column) : Vector{};
  const Vector key_factor = NORMED ? Vector::load(key_norm + column) : Vector{};
  const Vector value_factor = VALUES_NORMED ? Vector::load(value_norm + column) : Vector{};
  pdl_wait();
  if (overwritten) {
    return;
  }

  const u64 row = u64(blockIdx.x) * stride + column;
  const int first_head = FIRST_HEAD + (blockIdx.y * (THREADS / WARP) + warp_index()) * WARP_HEADS;
  for (int head = first_head; head < min(first_head + WARP_HEADS, HEADS + KV_HEADS); ++head) {
    const bool is_query = head < HEADS;
    const int kv_head = head - HEADS;
    auto biased = [&](const bf16* own, int bias_row) {
      return BIASED ? Vector::load(own) + Vector::load(biases + bias_row * HEAD_SIZE + column) : Vector::load(own);
    };
    Vector x = biased(is_query ? queries + row + head * HEAD_SIZE : keys + row + kv_head * HEAD_SIZE, head);
    if (!is_query) {
      Vector value = biased(values + row + kv_head * HEAD_SIZE, head + KV_HEADS);
      if constexpr (VALUES_NORMED) {
        value = divided_by_rms(value, eps) * value_factor;
      }
      KV::append(cache[page_index(page, kv_head)], VALUES_PLANE, offset, value);
    }
    if constexpr (NORMED) {
      x = divided_by_rms(x, eps);
      x = is_query ? x * query_factor : x * key_factor;
    }
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      const float partner = __shfl_sync(ALL_LANES, x.at[i], leads ? lane + HALF_LANES : lane - HALF_LANES);
      x.at[i] = rotates ? fmaf(partner, sines.at[i], x.at[i] * cosines.at[i]) : x.at[i];
    }
    x = KV::transform(x);
    if (!is_query) {
      KV::append(cache[page_index(page, kv_head)], KEYS_PLANE, offset, x);
    } else if (lane < HEAD_LANES) {
      store_as(queries + row + head * HEAD_SIZE, x.operands());
    }
  }
}
