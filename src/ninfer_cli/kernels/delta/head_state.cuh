// One head's state, spread over a block's registers. Eight lanes share a row, each with four keys of every 32, and a
// thread has one row in each of ROUNDS rounds.
#pragma once

#include "delta/common.cuh"
#include "delta/state.cuh"

constexpr int LANES = 8;
constexpr int QUADS = HEAD_SIZE / LANES / 4;  // float4s of a row in a lane
constexpr int ROUND_ROWS = THREADS / LANES;
constexpr int ROUNDS = HEAD_SIZE / ROUND_ROWS;

using Row = float4[QUADS];

__device__ inline int row_of(int round) {
  return round * ROUND_ROWS + threadIdx.x / LANES;
}

__device__ inline int quad_at(int i) {
  return (i * LANES + threadIdx.x % LANES) * 4;
}

__device__ inline float dot(const float4& a, const float4& b) {
  return fmaf(a.x, b.x, fmaf(a.y, b.y, fmaf(a.z, b.z, a.w * b.w)));
}

__device__ inline float dot(const Row& a, const Row& b) {
  float sum = dot(a[0], b[0]);
#pragma unroll
  for (int i = 1; i < QUADS; ++i) {
    sum += dot(a[i], b[i]);
  }
  return warp_sum<LANES>(sum);
}

__device__ inline void load_row(Row& row, const float* source) {
#pragma unroll
  for (int i = 0; i < QUADS; ++i) {
    row[i] = load_as<float4>(source + quad_at(i));
  }
}

// Calls visit(round, quad, offset) for each of the thread's float4s. The offset is into the head's stored state.
template <class Visit>
__device__ inline void for_each_quad(Visit visit) {
  const int own = row_of(0) * HEAD_SIZE + quad_at(0);
#pragma unroll
  for (int i = 0; i < ROUNDS * QUADS; ++i) {
    visit(i / QUADS, i % QUADS, own + i / QUADS * ROUND_ROWS * HEAD_SIZE + i % QUADS * LANES * 4);
  }
}

struct HeadState {
  Row rows[ROUNDS];

  __device__ void load(const StateValue* stored) {
    for_each_quad([&](int round, int quad, int at) { rows[round][quad] = stored[at].load<float4>(); });
  }

  __device__ void store(StateValue* stored) const {
    for_each_quad([&](int round, int quad, int at) { stored[at].store(rows[round][quad]); });
  }

  // Applies one token's update, and rounds the result as storing it would.
  __device__ void apply(float decay, const float (&deltas)[ROUNDS], const Row& key) {
    for_each_quad([&](int round, int quad, int) {
      rows[round][quad] = StateValue::as_stored(updated(rows[round][quad], decay, deltas[round], key[quad]));
    });
  }

  __device__ void replay(const StateUpdate& update) {
    Row key;
    load_row(key, update.key);
    float deltas[ROUNDS];
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      deltas[round] = update.deltas[row_of(round)];
    }
    apply(update.decay, deltas, key);
  }
};
