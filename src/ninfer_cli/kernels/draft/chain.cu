// Chooses DFlash2's drafts from left to right, as `propose_chain` in ops/drafting.py describes.
//
// Parameters: RANK.
// Grid: (spans that sampled). Warp c scores candidate c, and then every warp makes the same choice.

#include "draft/choose.cuh"

static_assert(THREADS == CANDIDATES * WARP);

struct Shared {
  float scores[MAX_DRAFTS + 1][CANDIDATES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

extern "C" __global__ void __launch_bounds__(THREADS)
    draft_chain(const SamplingSpan* sampling_spans, const Sample* samples, const int* anchors, int width,
                const Token* candidates, const float* logits, const bf16* projected, int stride,
                const float* predecessors, const float* successors, Upcoming* upcoming) {
  pdl_launch_dependents();
  Shared& shared = shared_memory<Shared>();
  const Sample sample = samples[sampling_spans[blockIdx.x].first_sample];
  const int own = lane_index() % CANDIDATES;
  pdl_wait();

  const int anchor = anchors[blockIdx.x];
  int chosen = 0;
  for (int number = 1; number < width; ++number) {
    const int row = blockIdx.x * width + number;
    float sum = 0.0f;
    for (int column = lane_index() * VECTOR; column < RANK; column += WARP * VECTOR) {
      const Vector before = Vector::load(predecessors + ((row - 1) * CANDIDATES + chosen) * RANK + column);
      const Vector after = Vector::load(successors + (row * CANDIDATES + warp_index()) * RANK + column);
      const Vector product = before * Vector::load(projected + row * stride + column) * after;
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) {
        sum += product.at[i];
      }
    }
    sum = warp_sum(sum) + logits[row * CANDIDATES + warp_index()];
    const int id = candidates[row * CANDIDATES + own].id;
    if (lane_index() == 0) {
      shared.scores[number][warp_index()] = sum;
    }
    __syncthreads();

    chosen = choose_candidate(shared.scores[number][own], id, sample, anchor + number);
    if (threadIdx.x == chosen) {
      upcoming[sample.slot].ids[number] = id;
    }
  }
}
