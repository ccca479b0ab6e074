// Applies updates that delta/step.cu recorded to all DeltaNet layers' states: accepted drafts', or pending ones.
//
// Parameters: KEY_HEADS, VALUE_HEADS, TAPS, HALF_STATE.
// Grid: (value heads, layers, commits). A warp takes a row of the state at a time, and a lane four keys of it.

#include "delta/common.cuh"
#include "delta/state.cuh"

constexpr int WARPS = THREADS / WARP;
constexpr int WARP_ROWS = HEAD_SIZE / WARPS;

struct Layer {
  StateValue* states;
  const StateUpdate* updates;
};

struct Commit {
  int slot;
  int first_row;
  int tokens;
};

extern "C" __global__ void __launch_bounds__(THREADS) delta_commit(const Layer* layers, const Commit* commits) {
  pdl_wait();
  const Layer layer = layers[blockIdx.y];
  const Commit commit = commits[blockIdx.z];
  const int head = blockIdx.x;
  const int first_value = warp_index() * WARP_ROWS;
  StateValue* stored = layer.states + state_offset(commit.slot, head) + first_value * HEAD_SIZE + lane_index() * 4;
  float4 state[WARP_ROWS];
#pragma unroll
  for (int row = 0; row < WARP_ROWS; ++row) {
    state[row] = stored[row * HEAD_SIZE].load<float4>();
  }
  for (int token = 0; token < commit.tokens; ++token) {
    const StateUpdate& update = layer.updates[(commit.first_row + token) * VALUE_HEADS + head];
    const float4 key = load_as<float4>(update.key + lane_index() * 4);
#pragma unroll
    for (int row = 0; row < WARP_ROWS; ++row) {
      state[row] = StateValue::as_stored(updated(state[row], update.decay, update.deltas[first_value + row], key));
    }
  }
#pragma unroll
  for (int row = 0; row < WARP_ROWS; ++row) {
    stored[row * HEAD_SIZE].store(state[row]);
  }
}
