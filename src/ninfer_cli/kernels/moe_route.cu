// Chooses each token's experts and weighs them.
//
// Parameters: EXPERTS, TOP, STRIDE (of a row of scores), SHARED_AT (the place of the shared expert's score in it).
// Grid: (tokens / warps). A warp takes a token, and lane k ends up with its choice k.

#include "moe.cuh"
#include "rank.cuh"

constexpr int LANE_EXPERTS = ceil_div(EXPERTS, WARP);
static_assert(TOP < WARP && TOP <= EXPERTS);

extern "C" __global__ void __launch_bounds__(THREADS) moe_route(const float* all_scores, int tokens, Choice* choices) {
  release_next_kernel();
  wait_for_previous_kernel();
  const int token = blockIdx.x * (THREADS / WARP) + warp_index();
  const int lane = lane_index();
  if (token >= tokens) {
    return;
  }
  const float* scores = all_scores + u64(token) * STRIDE;
  const float shared_score = scores[SHARED_AT];
  u64 ranks[LANE_EXPERTS];
  bool sound = true;
#pragma unroll
  for (int i = 0; i < LANE_EXPERTS; ++i) {
    const int expert = i * WARP + lane;
    const float score = expert < EXPERTS ? scores[expert] : 0.0f;
    ranks[i] = expert < EXPERTS ? rank_of(score, expert) : 0;
    sound = sound && score == score;
  }

  // Even a NaN has a rank of its own, so the choices are always different experts.
  u64 own = 0;
  u64 taken = ~0ull;
#pragma unroll
  for (int choice = 0; choice < TOP; ++choice) {
    u64 best = 0;
#pragma unroll
    for (int i = 0; i < LANE_EXPERTS; ++i) {
      best = Largest{}(best, choice == 0 || ranks[i] < taken ? ranks[i] : 0);
    }
    taken = reduce_lanes<WARP>(best, Largest{});
    own = lane == choice ? taken : own;
  }

  const float top_score = __shfl_sync(ALL_LANES, score_of(own), 0);
  const float weight = lane < TOP ? expf(score_of(own) - top_score) : 0.0f;
  const float total = sum_lanes(sound ? weight : 0.0f * minus_infinity());
  if (lane <= TOP) {
    const Choice choice = lane < TOP ? Choice{id_of(own), weight / total} : Choice{0, sigmoid(shared_score)};
    choices[token * (TOP + 1) + lane] = choice;
  }
}
