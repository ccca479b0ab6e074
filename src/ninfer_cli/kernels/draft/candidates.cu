// Lists the top-k of each row of DFlash2's logits, for residual/embed.cu. A span's first row lists its anchor.
//
// Parameters: TOKENIZER_SIZE, STRIDE, VOCABULARY.
// Grid: (a span's rows, spans that sampled).

#include "draft/head.cuh"

static_assert(sizeof(TopK) <= SHARED_BYTES);

extern "C" __global__ void __launch_bounds__(THREADS)
    draft_candidates(const SamplingSpan* sampling_spans, const Sample* samples, const float* all_logits,
                     const u64* slice_ranks, const int* ids, const Upcoming* upcoming, Token* candidates,
                     float* candidate_logits) {
  pdl_launch_dependents();
  const int slot = samples[sampling_spans[blockIdx.y].first_sample].slot;
  const int row = blockIdx.y * gridDim.x + blockIdx.x;
  const float* logits = all_logits + u64(row) * STRIDE;
  pdl_wait();
  if (blockIdx.x == 0) {
    if (threadIdx.x < CANDIDATES) {
      candidates[row * CANDIDATES + threadIdx.x].id = upcoming[slot].ids[0];
    }
    return;
  }

  const Candidate own = list_candidates(CANDIDATES, logits, slice_ranks + row * SLICES, ids);
  if (threadIdx.x < CANDIDATES) {
    candidates[row * CANDIDATES + threadIdx.x].id = own.id;
    candidate_logits[row * CANDIDATES + threadIdx.x] = own.logit;
  }
}
