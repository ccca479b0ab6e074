// One token of Gated DeltaNet for each sequence: convolution, state update and gated norm.
//
// Parameters: KEY_HEADS, VALUE_HEADS, TAPS.
// Grid: (value heads, spans). A block holds its head's state in registers, and loads it before it waits for the
// projection. Eight lanes share a row of the state, each with four keys of every 32.

#include "delta.cuh"

constexpr int LANES = 8;
constexpr int QUADS = SIZE / LANES / 4;  // float4s of a row in a lane
constexpr int ROUND_ROWS = THREADS / LANES;
constexpr int ROUNDS = SIZE / ROUND_ROWS;
constexpr int PARTS = 3;  // query, key, value
static_assert(THREADS * 2 >= PARTS * SIZE);

struct Shared {
  float mixed[PARTS][SIZE];
  float outputs[SIZE];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

__device__ inline float dot(const float4 (&a)[QUADS], const float4 (&b)[QUADS]) {
  float sum = 0.0f;
#pragma unroll
  for (int i = 0; i < QUADS; ++i) {
    sum += a[i].x * b[i].x + a[i].y * b[i].y + a[i].z * b[i].z + a[i].w * b[i].w;
  }
  return sum_lanes<LANES>(sum);
}

__device__ inline void load_row(float4 (&row)[QUADS], const float* source) {
#pragma unroll
  for (int i = 0; i < QUADS; ++i) {
    row[i] = load_as<float4>(source + (i * LANES + threadIdx.x % LANES) * 4);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    delta_step(const Span* spans, const bf16* channels, const bf16* z, const bf16* a, const bf16* b, int stride,
               const float* convolution, const float* rates, const float* biases, const float* factor, float eps,
               bf16* history, float* states, bf16* output) {
  release_next_kernel();
  Shared& shared = shared_memory<Shared>();
  const Span span = spans[blockIdx.y];
  const int head = blockIdx.x;
  const int first_row = threadIdx.x / LANES;
  float* stored = states + state_offset(span.slot, head) + first_row * SIZE;
  float4 state[ROUNDS][QUADS] = {};
  if (span.start > 0) {
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      load_row(state[round], stored + round * ROUND_ROWS * SIZE);
    }
  }

  // A thread convolves two channels. All but the newest tap can be summed already.
  const int part = min(threadIdx.x * 2 / SIZE, PARTS - 1);
  const int column = threadIdx.x * 2 % SIZE;
  const int channel = part * KEYS_AT + (part == 2 ? head : head / GROUP) * SIZE + column;
  const float2 newest_tap = load_as<float2>(convolution + (TAPS - 1) * CHANNELS + channel);
  float2 past = {};
#pragma unroll
  for (int tap = 0; tap < TAPS - 1; ++tap) {
    const int position = span.start - (TAPS - 1) + tap;
    const u32 pair = position < 0 ? 0 : load_as<u32>(history + history_offset(span.slot, position) + channel);
    const float2 weight = load_as<float2>(convolution + tap * CHANNELS + channel);
    past.x = fmaf(weight.x, low_of(pair), past.x);
    past.y = fmaf(weight.y, high_of(pair), past.y);
  }
  const float rate = rates[head];
  const float bias = biases[head];
  const float own_factor = factor[threadIdx.x % SIZE];
  wait_for_previous_kernel();

  const u64 row = u64(span.first_row) * stride;
  const u32 newest = load_as<u32>(channels + row + channel);
  const float gate = to_float(z[row + head * SIZE + threadIdx.x % SIZE]);
  const float beta = sigmoid(to_float(b[row + head]));
  const float decay = expf(log_decay(to_float(a[row + head]), bias, rate));
  if (threadIdx.x * 2 < PARTS * SIZE) {
    shared.mixed[part][column] = silu(fmaf(newest_tap.x, low_of(newest), past.x));
    shared.mixed[part][column + 1] = silu(fmaf(newest_tap.y, high_of(newest), past.y));
    if (part == 2 || head % GROUP == 0) {
      store_as(history + history_offset(span.slot, span.start) + channel, newest);
    }
  }
  __syncthreads();

  // The output comes from the old state: (decay S + u k^T) q = decay S q + u (k . q).
  float4 query[QUADS];
  float4 key[QUADS];
  load_row(query, shared.mixed[0]);
  load_row(key, shared.mixed[1]);
  const float query_scale = rsqrtf(dot(query, query) + L2_EPS) * QUERY_SCALE;
  const float key_scale = rsqrtf(dot(key, key) + L2_EPS);
  const float overlap = dot(query, key);
  float writes[ROUNDS];
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    const int value = round * ROUND_ROWS + first_row;
    writes[round] = beta * (shared.mixed[2][value] - decay * key_scale * dot(state[round], key)) * key_scale;
    const float result = (decay * dot(state[round], query) + writes[round] * overlap) * query_scale;
    if (threadIdx.x % LANES == 0) {
      shared.outputs[value] = result;
    }
  }
  __syncthreads();

  if (threadIdx.x < SIZE) {
    const float4 four = load_as<float4>(shared.outputs + lane_index() * 4);
    const float squares = sum_lanes(four.x * four.x + four.y * four.y + four.z * four.z + four.w * four.w);
    const float normed = shared.outputs[threadIdx.x] * rsqrtf(squares / SIZE + eps) * own_factor;
    output[(u64(span.first_row) * VALUE_HEADS + head) * SIZE + threadIdx.x] = to_bf16(normed * silu(gate));
  }
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
#pragma unroll
    for (int i = 0; i < QUADS; ++i) {
      const float4 old = state[round][i];
      const float write = writes[round];
      store_as(stored + round * ROUND_ROWS * SIZE + (i * LANES + threadIdx.x % LANES) * 4,
               make_float4(fmaf(write, key[i].x, decay * old.x), fmaf(write, key[i].y, decay * old.y),
                           fmaf(write, key[i].z, decay * old.z), fmaf(write, key[i].w, decay * old.w)));
    }
  }
}
