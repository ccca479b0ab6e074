// The stateless part of Gated DeltaNet's chunked scan: the convolution, the L2 norms, and each chunk's factors.
//
// Parameters: KEY_HEADS, VALUE_HEADS, TAPS, HISTORY.
// Grid: (key heads, chunks, spans). A block takes a key head's query and key and the GROUP value heads that use them.
// In the convolution a thread takes eight channels of eight tokens; then a warp computes each value head's factors.

#include "delta/common.cuh"

constexpr int HEAD_LANES = HEAD_SIZE / VECTOR;
constexpr int THREAD_TOKENS = 8;
constexpr int PART_THREADS = HEAD_LANES * CHUNK / THREAD_TOKENS;
static_assert(THREADS == (2 + GROUP) * PART_THREADS && TAPS - 1 <= THREAD_TOKENS && CHUNK == WARP);

constexpr int QUERIES = 0;
constexpr int KEYS = 1;

struct Shared {
  PaddedRow<HEAD_SIZE> rows[2][CHUNK];  // QUERIES and KEYS
  float dots[2][CHUNK][CHUNK + 4];      // Q K^T and K K^T
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

__device__ inline void convolve(const Span& span, const bf16* channels, int stride, const float* convolution,
                                bf16* history, operand* convolved, Shared& shared) {
  const int part = threadIdx.x / PART_THREADS;
  const int column = threadIdx.x % HEAD_LANES * VECTOR;
  const int channel = column + (part <= KEYS ? part * KEYS_AT + blockIdx.x * HEAD_SIZE
                                             : VALUES_AT + (blockIdx.x * GROUP + part - 2) * HEAD_SIZE);
  const int first_in_chunk = threadIdx.x % PART_THREADS / HEAD_LANES * THREAD_TOKENS;
  const int first = blockIdx.y * CHUNK + first_in_chunk;
  const bf16* own = channels + u64(span.first_row) * stride + channel;

  uint4 inputs[TAPS - 1 + THREAD_TOKENS] = {};
#pragma unroll
  for (int i = 0; i < TAPS - 1 + THREAD_TOKENS; ++i) {
    const int token = first + i - (TAPS - 1);
    if (token >= 0 && token < span.tokens) {
      inputs[i] = load_as<uint4>(own + u64(token) * stride);
    } else if (token < 0 && span.start + token >= 0) {
      inputs[i] = load_as<uint4>(history + history_offset<HISTORY>(span.slot, span.start + token) + channel);
    }
  }
  // The one thread that reads a channel's history is the one that updates it.
  if (first == 0) {
    for (int token = max(span.tokens - (TAPS - 1), 0); token < span.tokens; ++token) {
      const uint4 input = load_as<uint4>(own + u64(token) * stride);
      store_as(history + history_offset<HISTORY>(span.slot, span.start + token) + channel, input);
    }
  }

  Vector taps[TAPS];
#pragma unroll
  for (int tap = 0; tap < TAPS; ++tap) {
    taps[tap] = Vector::load(convolution + tap * CHANNELS + channel);
  }
#pragma unroll
  for (int i = 0; i < THREAD_TOKENS; ++i) {
    Vector sum = {};
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) {
      const Vector input = Vector::unpack(inputs[i + tap]);
#pragma unroll
      for (int j = 0; j < VECTOR; ++j) {
        sum.at[j] = fmaf(taps[tap].at[j], input.at[j], sum.at[j]);
      }
    }
    Vector result = sum.map([](float x) { return silu(x); });
    if (part <= KEYS) {
      const float inverse_length = rsqrtf(warp_sum<HEAD_LANES>(result.sum_of_squares()) + L2_EPS);
      result = result * (part == QUERIES ? inverse_length * QUERY_SCALE : inverse_length);
      store_as(&shared.rows[part][first_in_chunk + i][column], result.operands());
    }
    if (first + i < span.tokens) {
      store_as(convolved + u64(span.first_row + first + i) * CHANNELS + channel, result.operands());
    }
  }
}

// Four warps take the upper and lower 16 rows of the queries and of the keys.
__device__ inline void compute_dots(Shared& shared) {
  const int part = warp_index() / 2;
  const int first_row = warp_index() % 2 * MMA_M;
  float sums[CHUNK / MMA_N][4] = {};
#pragma unroll
  for (int column = 0; column < HEAD_SIZE; column += MMA_K) {
    u32 rows[4];
    load_a_fragment(rows, shared.rows[part] + first_row, column);
    mma_nt(sums, rows, shared.rows[KEYS], column);
  }
#pragma unroll
  for (int i = 0; i < CHUNK / MMA_N; ++i) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      float* row = shared.dots[part][first_row + side * MMA_M / 2 + lane_index() / QUAD];
      store_as(row + i * MMA_N + lane_index() % QUAD * 2, make_float2(sums[i][2 * side], sums[i][2 * side + 1]));
    }
  }
}

// Lane j gives token j's gates, and solves for column j by forward substitution. The decays scale rows and columns of
// A alike, so they can be left out of the inversion and put back after it.
__device__ inline void factor_chunk(ChunkFactors& factors, float own_log_decay, float own_beta, const Shared& shared) {
  const int lane = lane_index();
  const float own_total = warp_inclusive_sum(own_log_decay);
  factors.from_start[lane] = fast_exp(own_total);
  factors.to_end[lane] = fast_exp(__shfl_sync(ALL_LANES, own_total, CHUNK - 1) - own_total);

  float inverse[CHUNK];
#pragma unroll
  for (int i = 0; i < CHUNK; ++i) {
    float sum = 0.0f;
#pragma unroll
    for (int j = 0; j < i; ++j) {
      sum = fmaf(shared.dots[KEYS][i][j], inverse[j], sum);
    }
    const float beta = __shfl_sync(ALL_LANES, own_beta, i);
    const float total = __shfl_sync(ALL_LANES, own_total, i);
    inverse[i] = lane == i ? 1.0f : -beta * sum;
    const float decay = lane <= i ? fast_exp(total - own_total) : 0.0f;
    const float exact = inverse[i] * decay * own_beta;
    const operand rounded = to_operand(exact);
    factors.solve[i][lane] = rounded;
    factors.solve_low[i][lane] = to_operand(exact - unpack_operands(rounded).x);
    factors.scores[i][lane] = to_operand(shared.dots[QUERIES][i][lane] * decay);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, THREADS <= 320 ? 2 : 1)
    delta_prepare(const Span* spans, const bf16* channels, const bf16* a, const bf16* b, int stride,
                  const float* convolution, const float* rates, const float* biases, bf16* history, operand* convolved,
                  ChunkFactors* all_factors) {
  pdl_launch_dependents();
  Shared& shared = shared_memory<Shared>();
  const Span span = spans[blockIdx.z];
  pdl_wait();
  if (blockIdx.y * CHUNK >= span.tokens) {
    return;
  }

  // Tokens past the end neither decay the state nor write to it.
  const int head = blockIdx.x * GROUP + warp_index();
  const int token = blockIdx.y * CHUNK + lane_index();
  float own_log_decay = 0.0f;
  float own_beta = 0.0f;
  if (warp_index() < GROUP && token < span.tokens) {
    const u64 row = u64(span.first_row + token) * stride;
    own_log_decay = log_decay(to_float(a[row + head]), biases[head], rates[head]);
    own_beta = sigmoid(to_float(b[row + head]));
  }

  convolve(span, channels, stride, convolution, history, convolved, shared);
  __syncthreads();
  if (warp_index() < 4) {
    compute_dots(shared);
  }
  __syncthreads();
  if (warp_index() < GROUP) {
    factor_chunk(all_factors[factors_index(span, blockIdx.z, blockIdx.y, head)], own_log_decay, own_beta, shared);
  }
}
