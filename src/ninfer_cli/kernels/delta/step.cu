// Gated DeltaNet a token at a time: convolution, state update and gated norm.
//
// Parameters: KEY_HEADS, VALUE_HEADS, TAPS, HISTORY, HALF_STATE, TOKENS (the maximum in a span), PENDING (the most
// pending updates of a slot), PERSISTENT, TILED.
// Grid: (tasks). A task is one value head of one span. Its block loads the state before the PDL wait.
//
// With one token the new state is stored. With more, they are an anchor and drafts: the state is left as it was, and
// each token's update is recorded for delta/commit.cu. Both must give the same bits, so no product is left for the
// compiler to fuse with a sum.
//
// With PENDING, most steps spare the store: they record their update after the slot's pending ones, and later steps
// replay those on the stored state. The arithmetic is the same, so no bit depends on when the state was stored.
//
// With PERSISTENT, the grid may be smaller. A block takes tasks in turn, and copies the next one's state into shared
// memory while it works on the current one.

#include "delta/head_state.cuh"
#include "delta/output.cuh"

constexpr bool VERIFIES = TOKENS > 1;
constexpr bool DEFERS = PENDING > 0;
constexpr int PARTS = 4;  // query, key, value, and the gate z
constexpr int VALUE = 2;
constexpr int GATE = 3;
static_assert(THREADS * 2 == PARTS * HEAD_SIZE && (!PERSISTENT || (DEFERS && !HALF_STATE)));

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

struct Task {
  Span span;
  Deferral deferral;
  int head;
};

// An fp32 state on its way to the registers. Each thread takes what it fetched.
struct FetchedState {
  float4 quads[PERSISTENT ? ROUNDS * QUADS * THREADS : 1];

  __device__ float4& own(int round, int quad) {
    return quads[(round * QUADS + quad) * THREADS + threadIdx.x];
  }

  // Starts copying the state, or zeros unless it is `valid`.
  __device__ void fetch(const StateValue* stored, bool valid) {
    for_each_quad([&](int round, int quad, int at) { cp_async_zfill(&own(round, quad), stored + at, valid); });
  }

  __device__ void move_to(HeadState& state) {
    for_each_quad([&](int round, int quad, int) { state.rows[round][quad] = own(round, quad); });
  }
};

struct Shared {
  Step steps[TOKENS];
  StateUpdate pending[DEFERS ? PENDING : 1];
  FetchedState next_state;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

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

// The output comes from the old state: (decay S + u k^T) q = decay S q + u (k . q). The update is recorded unless the
// state is to be stored.
__device__ inline void advance(HeadState& state, Step& step, bool stores, StateUpdate* update) {
  Row query;
  Row key;
  load_row(query, step.parts[0]);
  load_row(key, step.parts[1]);
  const float query_scale = rsqrtf(dot(query, query) + L2_EPS) * QUERY_SCALE;
  const float key_scale = rsqrtf(dot(key, key) + L2_EPS);
  const float query_dot_key = dot(query, key);
  const float decay = step.decay;
  float deltas[ROUNDS];
  float results[ROUNDS];
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    const float error = fmaf(-decay * key_scale, dot(state.rows[round], key), step.parts[VALUE][row_of(round)]);
    deltas[round] = step.beta * error * key_scale;
    results[round] = fmaf(deltas[round], query_dot_key, decay * dot(state.rows[round], query)) * query_scale;
  }
  if (threadIdx.x % LANES == 0) {
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      step.outputs[row_of(round)] = results[round];
      if (!stores) {
        update->deltas[row_of(round)] = deltas[round];
      }
    }
  }
  if (VERIFIES || stores) {
    state.apply(decay, deltas, key);
  }
  if (!stores && threadIdx.x < HEAD_SIZE) {
    update->key[threadIdx.x] = step.parts[1][threadIdx.x];
    if (threadIdx.x == 0) {
      update->decay = decay;
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, VERIFIES ? 1 : 2)
    delta_step(const Span* spans, int tasks, const bf16* channels, const bf16* z, const bf16* a, const bf16* b,
               int stride, const float* convolution, const float* rates, const float* biases, const float* factor,
               float eps, bf16* history, StateValue* states, const Deferral* deferrals, StateUpdate* updates,
               bf16* output) {
  pdl_launch_dependents();
  Shared& shared = shared_memory<Shared>();
  auto task_at = [&](int index) -> Task {
    const int span = index / VALUE_HEADS;
    return {spans[span], DEFERS ? deferrals[span] : Deferral{0, !VERIFIES}, index % VALUE_HEADS};
  };
  int index = blockIdx.x;
  Task next = task_at(index);
  auto fetch_next_state = [&] {
    if (index < tasks) {
      shared.next_state.fetch(states + state_offset(next.span.slot, next.head), next.span.start > 0);
    }
    cp_async_commit();
  };
  if constexpr (PERSISTENT) {
    fetch_next_state();
  }

#pragma unroll 1
  do {
    const Span span = next.span;
    const Deferral deferral = next.deferral;
    const int head = next.head;
    const int tokens = VERIFIES ? span.tokens : 1;
    StateUpdate* own_updates = updates + (DEFERS ? span.slot * PENDING : span.first_row) * VALUE_HEADS + head;
    StateValue* stored = states + state_offset(span.slot, head);
    HeadState state = {};
    index += gridDim.x;
    if (PERSISTENT && index < tasks) {
      next = task_at(index);
    } else if (!PERSISTENT && span.start > 0) {
      state.load(stored);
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
    const int gated = THREADS - 1 - threadIdx.x;  // the token whose gates this thread computes
    const bf16 own_a = gated < tokens ? a[first + gated * stride + head] : bf16{};
    const bf16 own_b = gated < tokens ? b[first + gated * stride + head] : bf16{};

    // The large copy starts after the small loads, which would else wait behind it. The barrier also ends a task.
    if constexpr (PERSISTENT) {
      cp_async_wait<1>();
      shared.next_state.move_to(state);
      __syncthreads();
      fetch_next_state();
    }

    if (gated < tokens) {
      shared.steps[gated].beta = sigmoid(to_float(own_b));
      shared.steps[gated].decay = expf(log_decay(to_float(own_a), bias, rate));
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
      cp_async_wait<PERSISTENT ? 1 : 0>();
    }
    __syncthreads();

#pragma unroll 1
    for (int update = 0; update < deferral.pending; ++update) {
      state.replay(shared.pending[update]);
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
      output[(u64(span.first_row + token) * VALUE_HEADS + place_of(head)) * HEAD_SIZE + value] = to_bf16(result);
    }
    if (deferral.stores) {
      state.store(stored);
    }
  } while (PERSISTENT && index < tasks);
}
