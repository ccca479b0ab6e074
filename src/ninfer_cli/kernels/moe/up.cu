// activation(gate h, up h) as GEMVs, for any shared expert and each of a token's experts, side by side in one row.
//
// Parameters: Weights (one expert's gate and up), RUNS (its outputs / 8) and PAIRED; the same three for the shared
// expert, with no runs if there is none; Activation; BIASED, WARP_BUFFER_BYTES, CACHED, BLOCKS_PER_SM (as in
// moe/down.cu), and those of moe/top_k.cuh.
// Grid: (the shared expert's runs and then those of the TOP_K chosen, tokens). Warps divide a run along K.

#include "moe/top_k.cuh"
#include "moe/gemv.cuh"

constexpr int WARPS = THREADS / WARP;
constexpr int RESIDUAL_STRIPS = Weights::COLUMNS / TILE_ROWS;
constexpr int LANE_SQUARES = ceil_div(RESIDUAL_STRIPS, WARP);

struct Shared {
  WarpBuffer buffers[WARPS];
  float2 sums[WARPS][SIDE_ROWS];
  int expert;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Returns this warp's part of the gate and the up of a run. A paired strip holds both. If their formats differ, the
// gate's strips are followed by the up's, and a run is one side of a strip of each.
template <class Matrix, bool IS_PAIRED, class Ready>
__device__ inline float2 multiply_run(Location matrix, int run, const bf16* input, WarpBuffer& smem, Ready ready) {
  auto multiply = [&](int strip) {
    return multiply_strip<Matrix, WARPS>(matrix, strip, warp_index(), input, smem, ready);
  };
  if constexpr (IS_PAIRED) {
    return multiply(run);
  } else {
    const float2 gates = multiply(run / SIDES);
    const float2 ups = multiply(run / SIDES + Matrix::ROWS / TILE_ROWS / 2);
    return run % SIDES ? make_float2(gates.y, ups.y) : make_float2(gates.x, ups.x);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    moe_up(const u8* experts, int expert_stride, const u8* shared_expert, const float* scores,
           const Choices* choices, const bf16* normed, const float* squares, float eps, bf16* output,
           const RoutingTable* table, const float* biases) {
  Shared& shared = shared_memory<Shared>();
  const int token = blockIdx.y;
  const int chosen_run = int(blockIdx.x) - SHARED_RUNS;
  const bf16* input = normed + token * Weights::COLUMNS;
  WarpBuffer& smem = shared.buffers[warp_index()];

  // The first warp finishes the token's RMS norm; see gemm/epilogues.cuh.
  float own_squares[LANE_SQUARES] = {};
  auto ready = [&] {
    pdl_wait();
    pdl_launch_dependents();  // after the wait, so that moe/down.cu may read choices and locations before its own
#pragma unroll
    for (int i = 0; i < LANE_SQUARES; ++i) {
      const int strip = i * WARP + lane_index();
      if (squares && warp_index() == 0 && strip < RESIDUAL_STRIPS) {
        own_squares[i] = squares[token * RESIDUAL_STRIPS + strip];
      }
    }
  };
  float2 own;
  float2 bias = {};
  if (SHARED_RUNS > 0 && chosen_run < 0) {
    own = multiply_run<SharedWeights, SHARED_PAIRED>(resident(shared_expert), blockIdx.x, input, smem, ready);
  } else {
    pdl_wait();
    const Routing routing = {scores, table, choices};
    const int chosen = routing.expert(token, chosen_run / RUNS, shared.expert);
    const Location expert = locate<CACHED>(experts, expert_stride, chosen);
    if (BIASED && threadIdx.x < SIDE_ROWS) {
      const float* gate = biases + chosen * Weights::ROWS + chosen_run % RUNS * (PAIRED ? TILE_ROWS : SIDE_ROWS);
      bias = make_float2(gate[threadIdx.x], gate[threadIdx.x + (PAIRED ? SIDE_ROWS : Weights::ROWS / 2)]);
    }
    own = multiply_run<Weights, PAIRED>(expert, chosen_run % RUNS, input, smem, ready);
  }
  float sum = 0.0f;
#pragma unroll
  for (int i = 0; i < LANE_SQUARES; ++i) {
    sum += own_squares[i];
  }
  const float scale = squares ? rsqrtf(fmaf(warp_sum(sum), 1.0f / Weights::COLUMNS, eps)) : 1.0f;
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
    gate = BIASED ? fmaf(gate, scale, bias.x) : gate * scale;
    up = BIASED ? fmaf(up, scale, bias.y) : up * scale;
    output[(token * gridDim.x + blockIdx.x) * SIDE_ROWS + threadIdx.x] = to_bf16(Activation::join(gate, up));
  }
}
