// Chooses a draft among the best ids of each row of a drafter's logits.
//
// Parameters: TOKENIZER_SIZE, STRIDE, VOCABULARY.
// Grid: (a span's rows, spans that sampled). Row i gives draft `first + i`.

#include "draft/choose.cuh"
#include "draft/head.cuh"

static_assert(sizeof(TopK) <= SHARED_BYTES);

extern "C" __global__ void __launch_bounds__(THREADS)
    draft_best(const SamplingSpan* sampling_spans, const Sample* samples, const int* anchors, const float* logits,
               const u64* slice_ranks, const int* ids, int first, Upcoming* upcoming) {
  pdl_launch_dependents();
  const Sample sample = samples[sampling_spans[blockIdx.y].first_sample];
  const int row = blockIdx.y * gridDim.x + blockIdx.x;
  const int number = first + blockIdx.x;
  pdl_wait();
  if (number == 0) {
    return;
  }
  const int count = sample.temperature > 0.0f ? CANDIDATES : 1;
  const Candidate own = list_candidates(count, logits + u64(row) * STRIDE, slice_ranks + row * SLICES, ids);
  if (warp_index() == 0 && lane_index() == choose_candidate(own.logit, own.id, sample, anchors[blockIdx.y] + number)) {
    upcoming[sample.slot].ids[number] = own.id;
  }
}
