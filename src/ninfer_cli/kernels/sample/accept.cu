// Accepts a span's samples up to the first that differs from its next draft, and counts them for the penalties. A span
// without drafts has one sample.
//
// Parameters: STRIDE (of a row of `counts` and of `last_seen`).
// Grid: (spans that sample). Lane i takes sample i.

#include "common/pass.cuh"

static_assert(THREADS == WARP && MAX_DRAFTS < WARP);

extern "C" __global__ void __launch_bounds__(THREADS)
    sample_accept(const SamplingSpan* sampling_spans, const Sample* samples, Token* tokens, int* results, int* counts,
                  int* last_seen, Upcoming* upcoming, int* anchors, int* last_rows) {
  pdl_launch_dependents();
  const SamplingSpan span = sampling_spans[blockIdx.x];
  const int lane = lane_index();
  const int index = span.first_sample + min(lane, span.samples - 1);
  const Sample sample = samples[index];
  pdl_wait();

  const int result = results[index];
  const bool agrees = lane < span.usable && result == resolve(tokens[sample.row + 1].id, upcoming[sample.slot]);
  const int last = warp_reduce<WARP>(agrees ? WARP : lane, [](int a, int b) { return min(a, b); });
  const int id = max(result, 0);  // after a failure, the pass already queued still needs a token to embed
  if (lane <= last) {
    atomicAdd(counts + u64(sample.slot) * STRIDE + id, 1);
    if (sample.repetition_penalty != 1.0f) {
      atomicMax(last_seen + u64(sample.slot) * STRIDE + id, sample.position + 1);
    }
  } else if (lane < span.samples) {
    results[index] = REJECTED;
  }
  if (lane == last) {
    upcoming[sample.slot].ids[0] = id;
    tokens[sample.row].next = LAST_SAMPLED;
    anchors[blockIdx.x] = sample.position;
    last_rows[blockIdx.x] = sample.row;
  }
}
