// Takes the arg max of each row of a drafter's logits as a draft.
//
// Parameters: TOKENIZER_SIZE, STRIDE, VOCABULARY.
// Grid: (a span's rows, spans that sampled). Row i gives draft `first + i`.

#include "draft/head.cuh"
#include "sample/top_k.cuh"

static_assert(sizeof(TopK) <= SHARED_BYTES);

extern "C" __global__ void __launch_bounds__(THREADS)
    draft_best(const SamplingSpan* sampling_spans, const Sample* samples, const u64* slice_ranks, const int* ids,
               int first, Upcoming* upcoming) {
  pdl_launch_dependents();
  TopK& top_k = shared_memory<TopK>();
  const int slot = samples[sampling_spans[blockIdx.y].first_sample].slot;
  const int number = first + blockIdx.x;
  pdl_wait();
  top_k.load(slice_ranks + (blockIdx.y * gridDim.x + blockIdx.x) * SLICES);
  const u64 best = top_k.best();
  if (threadIdx.x == 0 && number > 0) {
    upcoming[slot].ids[number] = ranked_token(best, ids);
  }
}
