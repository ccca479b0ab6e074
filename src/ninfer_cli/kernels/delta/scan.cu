// Gated DeltaNet's chunked scan: carries the state through a span's chunks, by the equations in delta/common.cuh.
//
// Parameters: KEY_HEADS, VALUE_HEADS, TAPS, HALF_STATE, STAGES, TILED.
// Grid: (HEAD_SIZE / BLOCK_VALUES, value heads, spans).
//
// Rows of the state do not affect one another, so a warp keeps 16 of them in its accumulators from the first chunk to
// the last. Those are the M rows of all its MMAs, and each result is the next one's A operand without a shuffle, so
// warps exchange nothing. Chunks arrive through a multistage cp.async pipeline.

#include "delta/output.cuh"
#include "delta/state.cuh"

constexpr int BLOCK_VALUES = THREADS / WARP * MMA_M;
constexpr int OUTPUT_WIDTH = VALUE_HEADS * HEAD_SIZE;
constexpr int KEY_FRAGMENTS = HEAD_SIZE / MMA_N;
constexpr int TOKEN_FRAGMENTS = CHUNK / MMA_N;

struct Stage {
  PaddedRow<HEAD_SIZE> queries[CHUNK];
  PaddedRow<HEAD_SIZE> keys[CHUNK];
  PaddedRow<BLOCK_VALUES> values[CHUNK];
  ChunkFactors factors;
};

struct Shared {
  Stage stages[STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

using State = float[KEY_FRAGMENTS][4];
using ByToken = float[TOKEN_FRAGMENTS][4];  // the warp's 16 values by the chunk's tokens

__device__ inline void scale_tokens(ByToken& x, const float (&factors)[CHUNK]) {
#pragma unroll
  for (int i = 0; i < TOKEN_FRAGMENTS; ++i) {
    const float2 pair = load_as<float2>(factors + i * MMA_N + lane_index() % QUAD * 2);
    x[i][0] *= pair.x;
    x[i][1] *= pair.y;
    x[i][2] *= pair.x;
    x[i][3] *= pair.y;
  }
}

// sums_i += sum over j of matrix_ij x_j.
__device__ inline void mix_tokens(ByToken& sums, const ByToken& x, const PaddedRow<CHUNK>* matrix) {
#pragma unroll
  for (int i = 0; i < TOKEN_FRAGMENTS; i += 2) {
    u32 fragment[4];
    to_a_fragment(fragment, x[i], x[i + 1]);
    mma_nt(sums, fragment, matrix, i * MMA_N);
  }
}

// x = values - x.
__device__ inline void subtract_from_values(ByToken& x, const Stage& stage) {
  const int lane = lane_index();
#pragma unroll
  for (int i = 0; i < TOKEN_FRAGMENTS; i += 2) {
    u32 pairs[4];
    const operand* token = stage.values[(i + lane / 16) * MMA_N + lane % 8];
    ldmatrix_x4_trans(pairs, token + warp_index() * MMA_M + lane / 8 % 2 * VECTOR);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      float* pair = &x[i + j / 2][j % 2 * 2];
      const float2 values = unpack_operands(pairs[j]);
      pair[0] = values.x - pair[0];
      pair[1] = values.y - pair[1];
    }
  }
}

__device__ inline void advance(State& state, ByToken& outputs, const Stage& stage) {
  ByToken errors = {};
#pragma unroll
  for (int i = 0; i < KEY_FRAGMENTS; i += 2) {
    u32 fragment[4];
    to_a_fragment(fragment, state[i], state[i + 1]);
    mma_nt(errors, fragment, stage.keys, i * MMA_N);
    mma_nt(outputs, fragment, stage.queries, i * MMA_N);
  }
  scale_tokens(errors, stage.factors.from_start);
  scale_tokens(outputs, stage.factors.from_start);
  subtract_from_values(errors, stage);

  ByToken deltas = {};
  mix_tokens(deltas, errors, stage.factors.solve);
  mix_tokens(deltas, errors, stage.factors.solve_low);
  mix_tokens(outputs, deltas, stage.factors.scores);

  scale_tokens(deltas, stage.factors.to_end);
  const float decay = stage.factors.from_start[CHUNK - 1];
#pragma unroll
  for (int i = 0; i < KEY_FRAGMENTS * 4; ++i) {
    state[i / 4][i % 4] *= decay;
  }
#pragma unroll
  for (int i = 0; i < TOKEN_FRAGMENTS; i += 2) {
    u32 fragment[4];
    to_a_fragment(fragment, deltas[i], deltas[i + 1]);
    mma_nn(state, fragment, stage.keys + i * MMA_N);
  }
}

// After the transpose a lane has two values of tokens g, g + 8, and so on. `own` is token g's, of `tokens` remaining.
__device__ inline void store_outputs(bf16* own, const ByToken& outputs, int tokens) {
  u32 pairs[TOKEN_FRAGMENTS][2];
#pragma unroll
  for (int i = 0; i < TOKEN_FRAGMENTS; ++i) {
    pairs[i][0] = movmatrix_trans(pack_bf16x2(outputs[i][0], outputs[i][1]));
    pairs[i][1] = movmatrix_trans(pack_bf16x2(outputs[i][2], outputs[i][3]));
  }
#pragma unroll
  for (int i = 0; i < TOKEN_FRAGMENTS; ++i) {
    if (i * MMA_N < tokens) {
      store_as(own + i * MMA_N * OUTPUT_WIDTH, pairs[i][0]);
      store_as(own + i * MMA_N * OUTPUT_WIDTH + MMA_M / 2, pairs[i][1]);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    delta_scan(const Span* spans, const operand* convolved, const ChunkFactors* all_factors, StateValue* states,
               bf16* output) {
  pdl_launch_dependents();
  Shared& shared = shared_memory<Shared>();
  const Span span = spans[blockIdx.z];
  const int head = blockIdx.y;
  const int chunks = ceil_div(span.tokens, CHUNK);
  const int g = lane_index() / QUAD;
  const int column = lane_index() % QUAD * 2;
  const int first_value = blockIdx.x * BLOCK_VALUES + warp_index() * MMA_M;

  StateValue* stored = states + state_offset(span.slot, head) + (first_value + g) * HEAD_SIZE + column;
  auto stored_pair = [&](int i) { return stored + i % 2 * MMA_M / 2 * HEAD_SIZE + i / 2 * MMA_N; };
  State state;
#pragma unroll
  for (int i = 0; i < KEY_FRAGMENTS * 2; ++i) {
    const float2 pair = span.start > 0 ? stored_pair(i)->load<float2>() : float2{};
    state[i / 2][i % 2 * 2] = pair.x;
    state[i / 2][i % 2 * 2 + 1] = pair.y;
  }
  pdl_wait();

  auto prefetch = [&](int chunk) {
    if (chunk < chunks) {
      Stage& stage = shared.stages[chunk % STAGES];
      const int tokens = span.tokens - chunk * CHUNK;
      const operand* rows = convolved + u64(span.first_row + chunk * CHUNK) * CHANNELS;
      const operand* queries = rows + head / GROUP * HEAD_SIZE;
      const operand* values = rows + VALUES_AT + head * HEAD_SIZE + blockIdx.x * BLOCK_VALUES;
      cp_async_rows(stage.queries, tokens, [&](int token) { return queries + token * CHANNELS; });
      cp_async_rows(stage.keys, tokens, [&](int token) { return queries + KEYS_AT + token * CHANNELS; });
      cp_async_rows(stage.values, tokens, [&](int token) { return values + token * CHANNELS; });
      const u8* factors = reinterpret_cast<const u8*>(all_factors + factors_index(span, blockIdx.z, chunk, head));
#pragma unroll
      for (int round = 0; round < ceil_div(sizeof(ChunkFactors), THREADS * VECTOR_BYTES); ++round) {
        const u32 offset = (round * THREADS + threadIdx.x) * VECTOR_BYTES;
        if (offset < sizeof(ChunkFactors)) {
          cp_async(reinterpret_cast<u8*>(&stage.factors) + offset, factors + offset);
        }
      }
    }
    cp_async_commit();
  };
#pragma unroll 1
  for (int chunk = 0; chunk < STAGES - 1; ++chunk) {
    prefetch(chunk);
  }

  const int output_column = place_of(head) * HEAD_SIZE + first_value + column;
  bf16* own_output = output + u64(span.first_row + g) * OUTPUT_WIDTH + output_column;
#pragma unroll 1
  for (int chunk = 0; chunk < chunks; ++chunk) {
    cp_async_wait<STAGES - 2>();
    __syncthreads();
    prefetch(chunk + STAGES - 1);
    ByToken outputs = {};
    advance(state, outputs, shared.stages[chunk % STAGES]);
    store_outputs(own_output, outputs, span.tokens - chunk * CHUNK - g);
    own_output += CHUNK * OUTPUT_WIDTH;
  }

#pragma unroll
  for (int i = 0; i < KEY_FRAGMENTS * 2; ++i) {
    stored_pair(i)->store(make_float2(state[i / 2][i % 2 * 2], state[i / 2][i % 2 * 2 + 1]));
  }
}
