// Accepts a span's samples up to the first that differs from its next draft, and counts them for the penalties. A span
// without drafts has one sample.
//
// Parameters: STRIDE (of a row of counts).
// Grid: (spans that draw). Lane i takes sample i.

#include "common/pass.cuh"

static_assert(THREADS == WARP && MAX_DRAFTS < WARP);

extern "C" __global__ void __launch_bounds__(THREADS)
    sample_accept(const Drawer* drawers, const Draw* draws, Token* tokens, int* results, int* counts,
                  Upcoming* upcoming, int* anchors, int* last_rows) {
  pdl_launch_dependents();
  const Drawer drawer = drawers[blockIdx.x];
  const int lane = lane_index();
  const int index = drawer.first_draw + min(lane, drawer.draws - 1);
  const Draw draw = draws[index];
  pdl_wait();

  const int result = results[index];
  const bool agrees = lane < drawer.usable && result == resolve(tokens[draw.row + 1].id, upcoming[draw.slot]);
  const int last = warp_reduce<WARP>(agrees ? WARP : lane, [](int a, int b) { return min(a, b); });
  const int id = max(result, 0);  // after a failure, the pass already queued still needs a token to embed
  if (lane <= last) {
    atomicAdd(counts + u64(draw.slot) * STRIDE + id, 1);
  } else if (lane < drawer.draws) {
    results[index] = REJECTED;
  }
  if (lane == last) {
    upcoming[draw.slot].ids[0] = id;
    tokens[draw.row].next = LAST_SAMPLED;
    anchors[blockIdx.x] = draw.position;
    last_rows[blockIdx.x] = draw.row;
  }
}
