// The experts' down projections as GEMVs on the output of moe/up.cu, weighted and added to the residual stream.
//
// Parameters: Weights (one expert's), HAS_SHARED, SharedWeights (unused without it), WARP_BUFFER_BYTES, CACHED,
// BLOCKS_PER_SM (0 lets the compiler choose), and those of moe/top_k.cuh.
// Grid: (strips of the output, tokens). Warp k takes the strip of choice k, and a last warp the shared expert's.

#include "moe/top_k.cuh"
#include "moe/gemv.cuh"

constexpr int WARPS = TOP_K + HAS_SHARED;
constexpr int SHARED_WIDTH = HAS_SHARED ? SharedWeights::COLUMNS : 0;
constexpr int ROW_WIDTH = SHARED_WIDTH + TOP_K * Weights::COLUMNS;
static_assert(THREADS == WARPS * WARP);

struct Shared {
  WarpBuffer buffers[WARPS];
  float2 sums[WARPS][SIDE_ROWS];
  Choices choices;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    moe_down(const u8* experts, int expert_stride, const u8* shared_expert, const float* scores,
             const Choices* choices, const bf16* rows, float* residual, const float* factor, bf16* normed,
             float* squares) {
  Shared& shared = shared_memory<Shared>();
  const int strip = blockIdx.x;
  const int token = blockIdx.y;
  const bool chosen = !HAS_SHARED || warp_index() < TOP_K;
  const Choice choice = Routing{scores, choices}.choice(token, warp_index(), shared.choices);
  const Location expert = locate<CACHED>(experts, expert_stride, choice.expert);
  const Outputs outputs = {residual, Weights::ROWS, factor, normed, squares};
  const OutputCoord coord = {token, strip, lane_index() % SIDE_ROWS, threadIdx.x < SIDE_ROWS};
  AddResidual::Prepared before;
  auto ready = [&] {
    pdl_wait();
    pdl_launch_dependents();  // any sooner, the next kernel's weight loads would compete with the experts'
    before = AddResidual::prepare(outputs, coord);
  };

  WarpBuffer& smem = shared.buffers[warp_index()];
  const bf16* row = rows + token * ROW_WIDTH;
  const bf16* own_row = row + SHARED_WIDTH + warp_index() * Weights::COLUMNS;
  const float2 own = chosen ? multiply_strip<Weights, 1>(expert, strip, 0, own_row, smem, ready)
                            : multiply_strip<SharedWeights, 1>(resident(shared_expert), strip, 0, row, smem, ready);
  if (lane_index() % ROW_LANES == 0) {
    shared.sums[warp_index()][lane_index() / ROW_LANES] = make_float2(own.x * choice.weight, own.y * choice.weight);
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
