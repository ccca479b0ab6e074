// Definitions shared by the Gated DeltaNet kernels. Needs the parameters KEY_HEADS, VALUE_HEADS and TAPS.
//
// The state is [slot][value head][value][key]. The convolution's history is [slot][HISTORY][CHANNELS] of bf16:
// a ring buffer that keeps the input of position p in row p % HISTORY. It has TAPS rows and one for each draft, so a
// step never writes a row that it reads, and rejected drafts overwrite nothing that is needed.
// Neither is ever cleared; what lies before position 0 counts as zero.
#pragma once

#include "common/fragments.cuh"
#include "common/pass.cuh"

constexpr int HEAD_SIZE = 128;  // of a key head and of a value head
constexpr int GROUP = VALUE_HEADS / KEY_HEADS;
constexpr int KEYS_AT = KEY_HEADS * HEAD_SIZE;  // channels are queries, keys, values
constexpr int VALUES_AT = 2 * KEYS_AT;
constexpr int CHANNELS = VALUES_AT + VALUE_HEADS * HEAD_SIZE;
constexpr float L2_EPS = 1e-6f;
constexpr float QUERY_SCALE = 0.08838834764831845f;  // 1 / sqrt(HEAD_SIZE)

__device__ inline u64 state_offset(int slot, int head) {
  return (u64(slot) * VALUE_HEADS + head) * HEAD_SIZE * HEAD_SIZE;
}

template <int ROWS>
__device__ inline u64 history_offset(int slot, int position) {
  return (u64(slot) * ROWS + position % ROWS) * CHANNELS;
}

// One token's update of one head's state: S <- decay S + deltas key^T.
struct __align__(16) StateUpdate {
  float key[HEAD_SIZE];
  float deltas[HEAD_SIZE];
  float decay;
};

__device__ inline float4 updated(const float4& state, float decay, float delta, const float4& key) {
  return make_float4(fmaf(delta, key.x, decay * state.x), fmaf(delta, key.y, decay * state.y),
                     fmaf(delta, key.z, decay * state.z), fmaf(delta, key.w, decay * state.w));
}

// The logarithm of a token's decay. `rate` is -exp(a_log).
__device__ inline float log_decay(float a, float bias, float rate) {
  const float x = a + bias;
  return rate * (fmaxf(x, 0.0f) + log1pf(expf(-fabsf(x))));
}

// Prefill is a chunked scan. With G_i the sum of log decays through token i of a chunk, and S the state before it:
//   r_i = v_i - from_start_i S k_i
//   u_i = sum over j of solve_ij r_j                       (token i's delta)
//   o_i = from_start_i S q_i + sum over j of scores_ij u_j
//   S  <- from_start_last S + sum over j of to_end_j u_j k_j^T
constexpr int CHUNK = 32;

struct __align__(16) ChunkFactors {
  PaddedRow<CHUNK> solve[CHUNK];      // (1 + A)^-1 diag(beta), where A_ij = beta_i (k_i . k_j) exp(G_i - G_j) for j < i
  PaddedRow<CHUNK> solve_low[CHUNK];  // the rounding error of `solve`, whose terms cancel when keys repeat
  PaddedRow<CHUNK> scores[CHUNK];     // (q_i . k_j) exp(G_i - G_j) for j <= i
  float from_start[CHUNK];            // exp(G_i)
  float to_end[CHUNK];                // exp(G_last - G_i)
};

// A span adds at most one partial chunk, so adding `span_index` keeps the spans' chunks apart.
__device__ inline u64 factors_index(const Span& span, int span_index, int chunk, int head) {
  return u64(span.first_row / CHUNK + span_index + chunk) * VALUE_HEADS + head;
}
