// The online softmax of prefill, in which each warp has 16 rows of the block and all of a tile's keys.
#pragma once

#include "attention/block.cuh"
#include "common/fragments.cuh"
#include "common/hadamard.cuh"

constexpr int SCORE_FRAGMENTS = BLOCK_N / MMA_N;
constexpr int COLUMN_WARPS = THREADS / WARP * MMA_M / BLOCK_M;  // those that divide the outputs of the same rows
constexpr int WARP_COLUMNS = HEAD_SIZE / COLUMN_WARPS;
constexpr int OUTPUT_FRAGMENTS = WARP_COLUMNS / MMA_N;

__device__ inline int warp_row() {
  return warp_index() / COLUMN_WARPS * MMA_M;
}

__device__ inline int warp_column() {
  return warp_index() % COLUMN_WARPS * WARP_COLUMNS;
}

__device__ inline int own_row(int side) {
  return warp_row() + lane_index() / QUAD + side * MMA_M / 2;
}

// Sets the scores of keys that a row's token does not see to minus infinity.
__device__ inline void mask(float (&scores)[SCORE_FRAGMENTS][4], const BlockInfo& block, int first_key) {
  const bool in_window = !WINDOW || block.position_of(warp_row() + MMA_M - 1) - first_key < WINDOW;
  if (in_window && first_key + BLOCK_N - 1 <= block.position_of(warp_row())) {
    return;
  }
  const int positions[2] = {block.position_of(own_row(0)), block.position_of(own_row(1))};
#pragma unroll
  for (int i = 0; i < SCORE_FRAGMENTS; ++i) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int key = first_key + i * MMA_N + lane_index() % QUAD * 2 + j % 2;
      scores[i][j] = block.hides(key, positions[j / 2]) ? minus_infinity() : scores[i][j];
    }
  }
}

// What a row carries from one slice to the next, in the buffer of the partial results. Its outputs wait in their final
// place, as fp16 fractions of `largest`.
struct __align__(16) Carry {
  float row_max;
  float sum;
  float largest;

  __device__ static Carry& of(const BlockInfo& block, int row, Partial* partials) {
    return reinterpret_cast<Carry*>(partials)[block.offset_of(row, HEADS * HEAD_SIZE) / HEAD_SIZE];
  }
};

// A lane's part of the online softmax of rows g and g + 8 (sides 0 and 1).
struct OnlineSoftmax {
  float outputs[OUTPUT_FRAGMENTS][4] = {};
  float row_max[2] = {MIN_SCORE, MIN_SCORE};
  float sums[2] = {};  // of this lane's keys only

  // Sets a row's maximum and rescales its sum. Returns the factor that the outputs need too.
  __device__ float update_max(int side, float value) {
    const float rescale = fast_exp2(row_max[side] - value);
    row_max[side] = value;
    sums[side] *= rescale;
    return rescale;
  }

  __device__ void rescale_outputs(int side, float rescale) {
#pragma unroll
    for (int i = 0; i < OUTPUT_FRAGMENTS; ++i) {
      outputs[i][2 * side] *= rescale;
      outputs[i][2 * side + 1] *= rescale;
    }
  }

  // Turns scores into unnormalised probabilities. `scale` makes them base-2 exponents, and raise(side, max) must call
  // `update_max` and see that the outputs are rescaled.
  template <class Raise>
  __device__ void exponentiate(float (&scores)[SCORE_FRAGMENTS][4], float scale, Raise raise) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      float top = MIN_SCORE;
#pragma unroll
      for (int i = 0; i < SCORE_FRAGMENTS; ++i) {
        top = fmaxf(top, fmaxf(scores[i][2 * side], scores[i][2 * side + 1]));
      }
      top = warp_reduce<QUAD>(top, Max{}) * scale;
      if (__any_sync(ALL_LANES, top > row_max[side])) {
        raise(side, fmaxf(top, row_max[side]));
      }
#pragma unroll
      for (int i = 0; i < 2 * SCORE_FRAGMENTS; ++i) {
        float& score = scores[i / 2][2 * side + i % 2];
        score = fast_exp2(fmaf(score, scale, -row_max[side]));
        sums[side] += score;
      }
    }
  }

  // Takes up what the slice before left, if there was one.
  __device__ void resume(const BlockInfo& block, Partial* partials, const bf16* output) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int row = own_row(side);
      const bool resumes = SLICED && block.slice.index > 0 && row < block.rows;
      const Carry carry = resumes ? Carry::of(block, row, partials) : Carry{MIN_SCORE};
      const u16* halves = output + block.offset_of(row, HEADS * HEAD_SIZE) + lane_index() % QUAD * 2;
      row_max[side] = carry.row_max;
      sums[side] = lane_index() % QUAD == 0 ? carry.sum : 0.0f;
#pragma unroll
      for (int i = 0; i < OUTPUT_FRAGMENTS && SLICED; ++i) {
        const u32 pair = resumes ? load_as<u32>(halves + i * MMA_N) : 0;
        outputs[i][2 * side] = half_to_float(pair) * carry.largest;
        outputs[i][2 * side + 1] = half_to_float(pair >> 16) * carry.largest;
      }
    }
  }

  __device__ void carry_over(const BlockInfo& block, Partial* partials, bf16* output) const {
    constexpr float TINY = 1e-30f;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      float largest = TINY;
#pragma unroll
      for (int i = 0; i < OUTPUT_FRAGMENTS; ++i) {
        largest = fmaxf(largest, fmaxf(fabsf(outputs[i][2 * side]), fabsf(outputs[i][2 * side + 1])));
      }
      const Carry carry = {row_max[side], warp_sum<QUAD>(sums[side]), warp_reduce<QUAD>(largest, Max{})};
      const float inverse = fast_reciprocal(carry.largest);
      const int row = own_row(side);
      if (row < block.rows) {
        u16* halves = output + block.offset_of(row, HEADS * HEAD_SIZE) + lane_index() % QUAD * 2;
        Carry::of(block, row, partials) = carry;
#pragma unroll
        for (int i = 0; i < OUTPUT_FRAGMENTS; ++i) {
          store_as(halves + i * MMA_N, pack_fp16x2(outputs[i][2 * side] * inverse, outputs[i][2 * side + 1] * inverse));
        }
      }
    }
  }

  // Stores the warp's rows: for the next slice, as partial results under split-KV, or normalised and gated.
  __device__ void store(const BlockInfo& block, const bf16* gates, int stride, const float* sinks, Partial* partials,
                        bf16* output) {
    if (block.carries_over()) {
      return carry_over(block, partials, output);
    }
    if constexpr (ROTATED_VALUES) {
      hadamard_rows(outputs);  // it is linear, so partial results can be merged afterwards
    }
    const int column = warp_column() + lane_index() % QUAD * 2;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const float sum = warp_sum<QUAD>(sums[side]);
      const int row = own_row(side);
      if (row < block.rows && block.splits > 1) {
        Partial& partial = block.partial_of(row, partials);
        partial.row_max = row_max[side];
        partial.sum = sum;
        if (block.tiles > 0) {
#pragma unroll
          for (int i = 0; i < OUTPUT_FRAGMENTS; ++i) {
            store_as(partial.values + i * MMA_N + column, make_float2(outputs[i][2 * side], outputs[i][2 * side + 1]));
          }
        }
      } else if (row < block.rows) {
        const float inverse = 1.0f / (sum + sink_weight(sinks, block.head_of(row), row_max[side]));
        const bf16* own_gates = gates + block.offset_of(row, stride) + column;
        bf16* own_output = output + block.offset_of(row, HEADS * HEAD_SIZE) + column;
        u32 gate_pairs[OUTPUT_FRAGMENTS];
#pragma unroll
        for (int i = 0; i < OUTPUT_FRAGMENTS; ++i) {
          gate_pairs[i] = GATED ? load_as<u32>(own_gates + i * MMA_N) : 0;
        }
#pragma unroll
        for (int i = 0; i < OUTPUT_FRAGMENTS; ++i) {
          const float low_gate = GATED ? sigmoid(low_of(gate_pairs[i])) : 1.0f;
          const float high_gate = GATED ? sigmoid(high_of(gate_pairs[i])) : 1.0f;
          const float low = outputs[i][2 * side] * inverse * low_gate;
          const float high = outputs[i][2 * side + 1] * inverse * high_gate;
          store_as(own_output + i * MMA_N, pack_bf16x2(low, high));
        }
      }
    }
  }
};
