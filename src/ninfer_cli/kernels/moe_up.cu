// silu(gate h) * (up h) for each of a token's experts and for the shared one, side by side in a row of the output.
//
// Parameters: Weights (one expert's paired strips), SharedWeights, TOP.
// Grid: (the shared expert's strips and then those of the TOP chosen, tokens). Warps divide a strip's tiles.

#include "moe.cuh"
#include "moe_strip.cuh"

constexpr int WARPS = THREADS / WARP;
constexpr int STRIPS = Weights::ROWS / TILE_ROWS;
constexpr int SHARED_STRIPS = SharedWeights::ROWS / TILE_ROWS;
constexpr int STREAM_STRIPS = Weights::COLUMNS / TILE_ROWS;

struct Shared {
  float2 sums[WARPS][SIDE_ROWS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// The factor that finishes the token's RMS norm; see epilogues.cuh.
__device__ inline float stream_scale(const float* squares, float eps) {
  float sum = 0.0f;
#pragma unroll
  for (int first = 0; first < STREAM_STRIPS; first += WARP) {
    sum += first + lane_index() < STREAM_STRIPS ? squares[first + lane_index()] : 0.0f;
  }
  return rsqrtf(sum_lanes(sum) * (1.0f / Weights::COLUMNS) + eps);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    moe_up(const u8* bank, int expert_bytes, const u8* shared_expert, const Choice* choices, const bf16* normed,
           const float* squares, float eps, bf16* output) {
  Shared& shared = shared_memory<Shared>();
  const int token = blockIdx.y;
  const int chosen_strip = int(blockIdx.x) - SHARED_STRIPS;
  const bf16* input = normed + token * Weights::COLUMNS;
  if (chosen_strip < 0) {
    prefetch_strip<SharedWeights>(shared_expert, blockIdx.x, threadIdx.x, THREADS);
  }
  wait_for_previous_kernel();
  release_next_kernel();  // only now, so that moe_down.cu may read the choices early

  const u8* expert = bank + u64(choices[token * (TOP + 1) + max(chosen_strip, 0) / STRIPS].expert) * expert_bytes;
  if (chosen_strip >= 0) {
    prefetch_strip<Weights>(expert, chosen_strip % STRIPS, threadIdx.x, THREADS);
  }
  const float scale = squares && warp_index() == 0 ? stream_scale(squares + token * STREAM_STRIPS, eps) : 1.0f;
  const float2 own = chosen_strip < 0
                         ? multiply_strip<SharedWeights, WARPS>(shared_expert, blockIdx.x, input, warp_index())
                         : multiply_strip<Weights, WARPS>(expert, chosen_strip % STRIPS, input, warp_index());
  if (lane_index() % ROW_LANES == 0) {
    shared.sums[warp_index()][lane_index() / ROW_LANES] = own;
  }
  __syncthreads();

  if (threadIdx.x < SIDE_ROWS) {
    float gate = 0.0f;
    float up = 0.0f;
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) {
      gate += shared.sums[warp][threadIdx.x].x;
      up += shared.sums[warp][threadIdx.x].y;
    }
    output[(token * gridDim.x + blockIdx.x) * SIDE_ROWS + threadIdx.x] = to_bf16(silu(gate * scale) * (up * scale));
  }
}
