// The scores that choose and weigh experts; see `Routing` in ops/protocol.py. A warp holds a token's, as sort keys.
//
// Needs EXPERTS, SIGMOID, NORMALISES, GROUPS, KEPT_GROUPS, and TABLED: whether there is a RoutingTable.
#pragma once

#include "sample/rank.cuh"

constexpr int LANE_EXPERTS = ceil_div(EXPERTS, WARP);
constexpr u32 NO_KEY = 0;  // lower than that of any score

// Key i of a lane is that of expert i * WARP + lane.
using Keys = u32[LANE_EXPERTS];

struct RoutingTable {
  float logit_biases[EXPERTS];
  float selection_biases[EXPERTS];
  float scales[EXPERTS];
};

// Returns the high half of a sort key. Any NaN sorts first, so that it reaches the weights.
__device__ inline u32 key_of(float score) {
  return score == score ? rank_of(score, 0) >> 32 : ~0u;
}

// Returns an expert's sigmoid, or for a softmax its logit.
__device__ inline float routing_score(const float* logits, const RoutingTable* table, int expert) {
  const float logit = TABLED ? logits[expert] + table->logit_biases[expert] : logits[expert];
  return SIGMOID ? 1.0f / (1.0f + expf(-logit)) : logit;
}

// Returns the key of the sum of a group's best two scores.
__device__ inline u32 group_key(const Keys& keys, int group) {
  u32 best = NO_KEY;
  u32 second = NO_KEY;
#pragma unroll
  for (int i = 0; i < LANE_EXPERTS; ++i) {
    const u32 key = (i * WARP + lane_index()) / (EXPERTS / GROUPS) == group ? keys[i] : NO_KEY;
    second = Max{}(second, key < best ? key : best);
    best = Max{}(best, key);
  }
  const u32 top = redux_max(best);
  const bool tied = __popc(__ballot_sync(ALL_LANES, best == top)) > 1;
  const u32 next = redux_max(best == top && !tied ? second : best);
  return key_of(score_of(u64(top) << 32) + (next == NO_KEY ? 0.0f : score_of(u64(next) << 32)));
}

// Gives the experts of all but the KEPT_GROUPS best groups a score of minus infinity.
__device__ inline void keep_best_groups(Keys& keys) {
  static_assert(GROUPS <= WARP && EXPERTS % GROUPS == 0);
  u32 own = NO_KEY;  // lane g has that of group g
#pragma unroll
  for (int group = 0; group < GROUPS; ++group) {
    const u32 key = group_key(keys, group);
    own = lane_index() == group ? key : own;
  }
  int better = 0;
#pragma unroll
  for (int group = 0; group < GROUPS; ++group) {
    const u32 other = __shfl_sync(ALL_LANES, own, group);
    better += other > own || (other == own && group < lane_index());
  }
  const u32 kept = __ballot_sync(ALL_LANES, better < KEPT_GROUPS);
#pragma unroll
  for (int i = 0; i < LANE_EXPERTS; ++i) {
    const int expert = i * WARP + lane_index();
    if (expert < EXPERTS && !(kept >> expert / (EXPERTS / GROUPS) & 1)) {
      keys[i] = key_of(minus_infinity());
    }
  }
}

__device__ inline void load_keys(Keys& keys, const float* logits, const RoutingTable* table) {
#pragma unroll
  for (int i = 0; i < LANE_EXPERTS; ++i) {
    keys[i] = NO_KEY;
    if (const int expert = i * WARP + lane_index(); expert < EXPERTS) {
      const float score = routing_score(logits, table, expert);
      keys[i] = key_of(SIGMOID && TABLED ? score + table->selection_biases[expert] : score);
    }
  }
  if constexpr (GROUPS > 1) {
    keep_best_groups(keys);
  }
}

// Returns the weight of the lane's choice, given its sort key. Lane 0 has the best.
__device__ inline float weight_of(u64 choice, bool chosen, const float* logits, const RoutingTable* table) {
  constexpr float TINY = 1e-20f;  // keeps sigmoids that are all 0 from giving NaN
  const int expert = chosen ? id_of(choice) : 0;
  const float top_score = __shfl_sync(ALL_LANES, score_of(choice), 0);
  float weight = 0.0f;
  if (chosen) {
    weight = SIGMOID ? routing_score(logits, table, expert) : expf(score_of(choice) - top_score);
  }
  if constexpr (NORMALISES) {
    weight /= SIGMOID ? warp_sum(weight) + TINY : warp_sum(weight);
  }
  return TABLED ? weight * table->scales[expert] : weight;
}
