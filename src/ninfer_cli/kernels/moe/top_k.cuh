// The top-k of a token's router scores. One warp does it, and lane k ends with choice k.
//
// Needs EXPERTS, TOP_K, STRIDE (of a row of scores), SHARED_SCORE_COLUMN (of a shared expert's score in it, or 0 if its
// weight is 1), and the parameters of moe/scoring.cuh.
#pragma once

#include "moe/common.cuh"
#include "moe/scoring.cuh"

static_assert(TOP_K < WARP && TOP_K <= EXPERTS);

using Choices = Choice[TOP_K + 1];

struct Routing {
  const float* scores;
  const RoutingTable* table;
  const Choices* choices;  // null unless moe/route.cu has run

  // Returns the sort key of choice `lane`, for the first `count`. Even a NaN has a key of its own, so the choices are
  // distinct experts.
  __device__ u64 rank(int token, int count = TOP_K) const {
    constexpr u32 TAKEN = NO_KEY;
    Keys keys;
    load_keys(keys, scores + u64(token) * STRIDE, table);
    u64 own = 0;
#pragma unroll
    for (int choice = 0; choice < TOP_K && choice < count; ++choice) {
      u32 best = TAKEN;
#pragma unroll
      for (int i = 0; i < LANE_EXPERTS; ++i) {
        best = Max{}(best, keys[i]);
      }
      best = redux_max(best);
      u32 first = 0;  // the lowest id with that key, inverted
#pragma unroll
      for (int i = LANE_EXPERTS - 1; i >= 0; --i) {
        first = keys[i] == best ? ~u32(i * WARP + lane_index()) : first;
      }
      first = redux_max(first);
#pragma unroll
      for (int i = 0; i < LANE_EXPERTS; ++i) {
        keys[i] = ~first == i * WARP + lane_index() ? TAKEN : keys[i];
      }
      own = lane_index() == choice ? u64(best) << 32 | first : own;
    }
    return own;
  }

  // Returns the lane's own choice, if it has one.
  __device__ Choice choose(int token, Choices& chosen) const {
    const int lane = lane_index();
    const float* row = scores + u64(token) * STRIDE;
    const float shared_score = row[SHARED_SCORE_COLUMN];
    const u64 own = rank(token);
    const float weight = weight_of(own, lane < TOP_K, row, table);
    const float shared_weight = SHARED_SCORE_COLUMN ? sigmoid(shared_score) : 1.0f;
    const Choice choice = lane < TOP_K ? Choice{id_of(own), weight} : Choice{0, shared_weight};
    if (lane <= TOP_K) {
      chosen[lane] = choice;
    }
    return choice;
  }

  // A whole block calls choice() or expert(). For one token, routing in every block is cheaper than a launch.
  __device__ Choice choice(int token, int index, Choices& smem) const {
    if (choices) {
      return choices[token][index];
    }
    if (warp_index() == 0) {
      choose(token, smem);
    }
    __syncthreads();
    return smem[index];
  }

  __device__ int expert(int token, int index, int& smem) const {
    if (choices) {
      return choices[token][index].expert;
    }
    if (warp_index() == 0) {
      const u64 own = rank(token, index + 1);
      if (lane_index() == index) {
        smem = id_of(own);
      }
    }
    __syncthreads();
    return smem;
  }
};
