// The experts' down projections as GEMVs on the output of moe/up.cu, weighted and added to the residual stream.
//
// Parameters: Weights (one expert's), HAS_SHARED, SharedWeights (unused without it), BIASED, WARP_BUFFER_BYTES,
// CACHED, BLOCKS_PER_SM (0 lets the compiler choose), and those of moe/top_k.cuh.
// Grid: (strips of the output, tokens). Each choice, and last any shared expert, has PARTS warps that divide its strip.

#include "moe/top_k.cuh"
#include "moe/gemv.cuh"

constexpr int WARPS = THREADS / WARP;
constexpr int PARTS = WARPS / (TOP_K + HAS_SHARED);
constexpr int SHARED_WIDTH = HAS_SHARED ? SharedWeights::COLUMNS : 0;
constexpr int ROW_WIDTH = SHARED_WIDTH + TOP_K * Weights::COLUMNS;
static_assert(WARPS % (TOP_K + HAS_SHARED) == 0);

struct Shared {
  WarpBuffer buffers[WARPS];
  float2 sums[WARPS][SIDE_ROWS];
  Choices choices;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    moe_down(const u8* experts, int expert_stride, const u8* shared_expert, const float* scores,
             const Choices* choices, const bf16* rows, float* residual, const float* factor, bf16* normed,
             float* squares, const RoutingTable* table, const float* biases) {
  Shared& shared = shared_memory<Shared>();
  const int strip = blockIdx.x;
  const int token = blockIdx.y;
  const int index = warp_index() / PARTS;
  const int part = warp_index() % PARTS;
  const bool chosen = !HAS_SHARED || index < TOP_K;
  const Choice choice = Routing{scores, table, choices}.choice(token, index, shared.choices);
  const Location expert = locate<CACHED>(experts, expert_stride, choice.expert);
  const Outputs outputs = {residual, Weights::ROWS, factor, normed, squares};
  const OutputCoord coord = {token, strip, lane_index() % SIDE_ROWS, threadIdx.x < SIDE_ROWS};
  const float* own_biases = biases + choice.expert * Weights::ROWS + strip * TILE_ROWS + lane_index() / ROW_LANES;
  const float2 bias =
      BIASED && chosen && part == 0 ? make_float2(own_biases[0], own_biases[SIDE_ROWS]) : make_float2(-0.0f, -0.0f);
  AddResidual::Prepared before;
  auto ready = [&] {
    pdl_wait();
    pdl_launch_dependents();  // any sooner, the next kernel's weight loads would compete with the experts'
    before = AddResidual::prepare(outputs, coord);
  };

  WarpBuffer& smem = shared.buffers[warp_index()];
  const bf16* row = rows + token * ROW_WIDTH;
  const bf16* own_row = row + SHARED_WIDTH + index * Weights::COLUMNS;
  const float2 own =
      chosen ? multiply_strip<Weights, PARTS>(expert, strip, part, own_row, smem, ready)
             : multiply_strip<SharedWeights, PARTS>(resident(shared_expert), strip, part, row, smem, ready);
  if (lane_index() % ROW_LANES == 0) {
    shared.sums[warp_index()][lane_index() / ROW_LANES] =
        make_float2((own.x + bias.x) * choice.weight, (own.y + bias.y) * choice.weight);
  }
  __syncthreads();

  if (warp_index() == 0) {
    float sums[SIDES] = {};
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) {
      sums[0] += shared.sums[warp][coord.g].x;
      sums[1] += shared.sums[warp][coord.g].y;
    }
    AddResidual::finish(outputs, coord, before, sums);
  }
}
