// Gated DeltaNet a token at a time: convolution, state update and gated norm.
//
// Parameters: KEY_HEADS, VALUE_HEADS, TAPS, HISTORY, HALF_STATE, TOKENS (the maximum in a span), PENDING (the
// most pending updates of a slot).
// Grid: (value heads, spans). A block holds its head's state in registers, and loads it before the PDL wait. Eight
// lanes share a row of the state, each with four keys of every 32.
//
// With one token the new state is stored. With more, they are an anchor and drafts: the state is left as it was, and
// each token's update is recorded for delta/commit.cu. Both must give the same bits, so no product is left for the
// compiler to fuse with a sum.
//
// With PENDING, most steps spare the store: they record their update after the slot's pending ones, and later steps
// replay those on the stored state. The arithmetic is the same, so no bit depends on when the state was stored.

#include "delta/common.cuh"
#include "delta/state.cuh"

constexpr bool VERIFIES = TOKENS > 1;
constexpr bool DEFERS = PENDING > 0;
constexpr int LANES = 8;
constexpr int QUADS = HEAD_SIZE / LANES / 4;  // float4s of a row in a lane
constexpr int ROUND_ROWS = THREADS / LANES;
constexpr int ROUNDS = HEAD_SIZE / ROUND_ROWS;
constexpr int PARTS = 4;  // query, key, value, and the gate z
constexpr int VALUE = 2;
constexpr int GATE = 3;
static_assert(THREADS * 2 == PARTS * HEAD_SIZE);

struct __align__(16) Step {
  float parts[PARTS][HEAD_SIZE];
  float outputs[HEAD_SIZE];
  float beta;
  float decay;
};

struct __align__(8) Deferral {
  int pending;
  int stores;
};

struct Shared {
  Step steps[TOKENS];
  StateUpdate pending[DEFERS ? PENDING : 1];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

using Row = float4[QUADS];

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

__device__ inline int quad_at(int i) {
  return (i * LANES + threadIdx.x % LANES) * 4;
}

__device__ inline void load_row(Row& row, const float* source) {
#pragma unroll
  for (int i = 0; i < QUADS; ++i) {
    row[i] = load_as<float4>(source + quad_at(i));
  }
}

__device__ inline void load_row(Row& row, const StateValue* source) {
#pragma unroll
  for (int i = 0; i < QUADS; ++i) {
    row[i] = source[quad_at(i)].load<float4>();
  }
}

__device__ inline void store_row(StateValue* target, const Row& row) {
#pragma unroll
  for (int i = 0; i < QUADS; ++i) {
    target[quad_at(i)].store(row[i]);
  }
}

// Starts copying a head's pending updates, which lie VALUE_HEADS apart.
__device__ inline void fetch_pending(Shared& shared, const StateUpdate* updates, int count) {
  constexpr int RUNS = sizeof(StateUpdate) / sizeof(uint4);
#pragma unroll
  for (int first = 0; first < PENDING * RUNS; first += THREADS) {
    if (const int run = first + threadIdx.x; run < count * RUNS) {
      const uint4* update = reinterpret_cast<const uint4*>(updates + run / RUNS * VALUE_HEADS);
      cp_async(reinterpret_cast<uint4*>(shared.pending) + run, update + run % RUNS);
    }
  }
  cp_async_commit();
}

__device__ inline void replay(Row (&state)[ROUNDS], const StateUpdate& update) {
  Row key;
  load_row(key, update.key);
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    const float delta = update.deltas[round * ROUND_ROWS + threadIdx.x / LANES];
#pragma unroll
    for (int i = 0; i < QUADS; ++i) {
      state[round][i] = StateValue::as_stored(updated(state[round][i], update.decay, delta, key[i]));
    }
  }
}

// The output comes from the old state: (decay S + u k^T) q = decay S q + u (k . q). The update is recorded unless the
// state is to be stored.
__device__ inline void advance(Row (&state)[ROUNDS], Step& step, bool stores, StateUpdate* update) {
  Row query;
  Row key;
  load_row(query, step.parts[0]);
  load_row(key, step.parts[1]);
  const float query_scale = rsqrtf(dot(query, query) + L2_EPS) * QUERY_SCALE;
  const float key_scale = rsqrtf(dot(key, key) + L2_EPS);
  const float query_dot_key = dot(query, key);
  const float decay = step.decay;
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    const int value = round * ROUND_ROWS + threadIdx.x / LANES;
    const float error = fmaf(-decay * key_scale, dot(state[round], key), step.parts[VALUE][value]);
    const float delta = step.beta * error * key_scale;
    const float result = fmaf(delta, query_dot_key, decay * dot(state[round], query)) * query_scale;
    if (threadIdx.x % LANES == 0) {
      step.outputs[value] = result;
      if (!stores) {
        update->deltas[value] = delta;
      }
    }
    if (VERIFIES || stores) {
#pragma unroll
      for (int i = 0; i < QUADS; ++i) {
        const float4 next = updated(state[round][i], decay, delta, key[i]);
        state[round][i] = VERIFIES ? StateValue::as_stored(next) : next;
      }
    }
  }
  if (!stores && threadIdx.x < HEAD_SIZE) {
    update->key[threadIdx.x] = step.parts[1][threadIdx.x];
    if (threadIdx.x == 0) {
      update->decay = decay;
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, VERIFIES ? 1 : 2)
    delta_step(const Span* spans, const bf16* channels, const bf16* z, const bf16* a, const bf16* b, int stride,
               const float* convolution, const float* rates, const float* biases, const float* factor, float eps,
               bf16* history, StateValue* states, const Deferral* deferrals, StateUpdate* updates, bf16* output) {
  pdl_launch_dependents();
  Shared& shared = shared_memory<Shared>();
  const Span span = spans[blockIdx.y];
  const int tokens = VERIFIES ? span.tokens : 1;
  const int head = blockIdx.x;
  const Deferral deferral = DEFERS ? deferrals[blockIdx.y] : Deferral{0, !VERIFIES};
  StateUpdate* own_updates = updates + (DEFERS ? span.slot * PENDING : span.first_row) * VALUE_HEADS + head;
  StateValue* stored = states + state_offset(span.slot, head) + threadIdx.x / LANES * HEAD_SIZE;
  Row state[ROUNDS] = {};
  if (span.start > 0) {
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      load_row(state[round], stored + round * ROUND_ROWS * HEAD_SIZE);
    }
  }

  // A thread takes two columns of one part. Those of the gate load taps too, and do not use them.
  const int part = threadIdx.x * 2 / HEAD_SIZE;
  const int column = threadIdx.x * 2 % HEAD_SIZE;
  const int channel = min(part, VALUE) * KEYS_AT + (part >= VALUE ? head : head / GROUP) * HEAD_SIZE + column;
  float2 taps[TAPS];
  u32 inputs[TAPS - 1 + TOKENS] = {};
#pragma unroll
  for (int tap = 0; tap < TAPS; ++tap) {
    const int position = span.start - (TAPS - 1) + tap;
    taps[tap] = load_as<float2>(convolution + tap * CHANNELS + channel);
    if (tap < TAPS - 1 && position >= 0) {
      inputs[tap] = load_as<u32>(history + history_offset<HISTORY>(span.slot, position) + channel);
    }
  }
  const float rate = rates[head];
  const float bias = biases[head];
  const float own_factor = factor[threadIdx.x % HEAD_SIZE];
  if constexpr (DEFERS) {
    fetch_pending(shared, own_updates, deferral.pending);
  }
  pdl_wait();

  const u64 first = u64(span.first_row) * stride;
  const bf16* own = first + (part == GATE ? z + head * HEAD_SIZE + column : channels + channel);
#pragma unroll
  for (int token = 0; token < TOKENS; ++token) {
    if (token < tokens) {
      inputs[TAPS - 1 + token] = load_as<u32>(own + token * stride);
    }
  }
  if (const int token = THREADS - 1 - threadIdx.x; token < tokens) {
    shared.steps[token].beta = sigmoid(to_float(b[first + token * stride + head]));
    shared.steps[token].decay = expf(log_decay(to_float(a[first + token * stride + head]), bias, rate));
  }
#pragma unroll
  for (int token = 0; token < TOKENS; ++token) {
    if (token < tokens) {
      const u32 newest = inputs[TAPS - 1 + token];
      float2 sum = {};
#pragma unroll
      for (int tap = 0; tap < TAPS; ++tap) {
        sum.x = fmaf(taps[tap].x, low_of(inputs[token + tap]), sum.x);
        sum.y = fmaf(taps[tap].y, high_of(inputs[token + tap]), sum.y);
      }
      shared.steps[token].parts[part][column] = silu(part == GATE ? low_of(newest) : sum.x);
      shared.steps[token].parts[part][column + 1] = silu(part == GATE ? high_of(newest) : sum.y);
      if (part == VALUE || (part < VALUE && head % GROUP == 0)) {
        store_as(history + history_offset<HISTORY>(span.slot, span.start + token) + channel, newest);
      }
    }
  }
  if constexpr (DEFERS) {
    cp_async_wait<0>();
  }
  __syncthreads();

#pragma unroll 1
  for (int update = 0; update < deferral.pending; ++update) {
    replay(state, shared.pending[update]);
  }
#pragma unroll 1
  for (int token = 0; token < tokens; ++token) {
    advance(state, shared.steps[token], deferral.stores, own_updates + (deferral.pending + token) * VALUE_HEADS);
  }
  __syncthreads();

  for (int token = threadIdx.x / HEAD_SIZE; token < tokens; token += THREADS / HEAD_SIZE) {
    const Step& step = shared.steps[token];
    const int value = threadIdx.x % HEAD_SIZE;
    const float4 four = load_as<float4>(step.outputs + lane_index() * 4);
    const float scale = rsqrtf(fmaf(warp_sum(dot(four, four)), 1.0f / HEAD_SIZE, eps));
    const float result = step.outputs[value] * scale * own_factor * step.parts[GATE][value];
    output[(u64(span.first_row + token) * VALUE_HEADS + head) * HEAD_SIZE + value] = to_bf16(result);
  }
  if (deferral.stores) {
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      store_row(stored + round * ROUND_ROWS * HEAD_SIZE, state[round]);
    }
  }
}
