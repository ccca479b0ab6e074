// Chooses DFlash2's drafts from left to right, as `propose_chain` in ops/drafting.py describes.
//
// Parameters: RANK.
// Grid: (spans that sampled). Warp c scores candidate c, and then every warp makes the same choice.

#include "sample/noise.cuh"
#include "common/pass.cuh"
#include "sample/rank.cuh"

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

    const float score = shared.scores[number][own];
    const float exponent = (score - warp_reduce<CANDIDATES>(score, Max{})) / sample.temperature;
    const float noise = Noise(sample.seed, anchor + number).gumbel(id);
    const float weight = expf(exponent);
    const float total = warp_sum<CANDIDATES>(weight);
    const bool sampled = sample.temperature > 0.0f && isfinite(total);  // a drafter's NaN must not bias the sample
    chosen = id_of(warp_reduce<CANDIDATES>(rank_of(sampled ? exponent + noise : score, own), Max{}));
    if (threadIdx.x < CANDIDATES) {
      Proposal& proposal = upcoming[sample.slot].proposals[number];
      proposal.ids[own] = id;
      proposal.probabilities[own] = sampled ? weight / total : own == chosen;
      if (own == chosen) {
        upcoming[sample.slot].ids[number] = id;
      }
    }
  }
}
