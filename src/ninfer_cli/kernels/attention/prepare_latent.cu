// A warp each: normalises a token's latent into the cache, rotates the rest of its key into the cache, and normalises
// any compressed query.
//
// Parameters: HEAD_SIZE (of the latent), ROTATED, RANK (of the compressed query, or 0).
// Grid: (tokens).

#include "common/pass.cuh"
#include "common/rope.cuh"

// A warp calls store(column, eight values) for each run of factor * rms(row). It does the PDL wait.
template <int WIDTH, class Store>
__device__ inline void normalise(const bf16* row, const float* factor, float eps, Store store) {
  constexpr int ROUNDS = ceil_div(WIDTH, WARP * VECTOR);
  Vector values[ROUNDS];
#pragma unroll
  for (int i = 0; i < ROUNDS; ++i) {
    values[i] = Vector::load(factor + min((i * WARP + lane_index()) * VECTOR, WIDTH - VECTOR));
  }
  pdl_wait();
  float squares = 0.0f;
#pragma unroll
  for (int i = 0; i < ROUNDS; ++i) {
    if (const int column = (i * WARP + lane_index()) * VECTOR; column < WIDTH) {
      const Vector run = Vector::load(row + column);
      squares += run.sum_of_squares();
      values[i] = values[i] * run;
    }
  }
  const float scale = rsqrtf(warp_sum(squares) / WIDTH + eps);
#pragma unroll
  for (int i = 0; i < ROUNDS; ++i) {
    if (const int column = (i * WARP + lane_index()) * VECTOR; column < WIDTH) {
      store(column, values[i] * scale);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    attention_prepare_latent(const Token* tokens, const bf16* queries, const bf16* keys, int stride,
                             const float* frequencies, const int* axes, float amplitude, const float* latent_norm,
                             float latent_eps, const float* query_norm, float query_eps, bf16* normed_queries,
                             operand* cache) {
  pdl_launch_dependents();
  const Token& token = tokens[blockIdx.x];
  const bf16* key = keys + u64(blockIdx.x) * stride;
  operand* cached = cache + u64(token.cache_row) * (HEAD_SIZE + ROTATED);
  if (warp_index() == 0) {
    normalise<HEAD_SIZE>(key, latent_norm, latent_eps,
                         [&](int column, const Vector& run) { store_as(cached + column, run.operands()); });
  } else if (warp_index() == 1) {
    for (int pair = lane_index(); pair < ROTATED / 2; pair += WARP) {
      const int column = HEAD_SIZE + 2 * pair;
      const PairRotation rotation = PairRotation::by(token.positions[axes[pair]] * frequencies[pair], amplitude);
      pdl_wait();
      store_as(cached + column, rotation.apply(load_as<u32>(key + column)));
    }
  } else if constexpr (RANK > 0) {
    bf16* normed = normed_queries + u64(blockIdx.x) * RANK;
    normalise<RANK>(queries + u64(blockIdx.x) * stride, query_norm, query_eps,
                    [&](int column, const Vector& run) { run.store(normed + column); });
  }
}
