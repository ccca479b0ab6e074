// Writes the inputs of a drafter's own pass, whose spans start where verification left each sequence.
//
// Grid: (spans that sampled). Lane i writes token i. The next kernel must be launched without PDL.

#include "common/pass.cuh"

static_assert(THREADS == WARP && MAX_DRAFTS < WARP);

extern "C" __global__ void __launch_bounds__(THREADS)
    draft_inputs(const SamplingSpan* sampling_spans, const Span* spans, const Context* contexts, const Token* tokens,
                 const int* tables, const int* anchors, int offset, int width, int first_id, int other_id,
                 int following, Span* own_spans, Context* own_contexts, Token* own_tokens) {
  const int index = sampling_spans[blockIdx.x].span;
  const int slot = spans[index].slot;
  const Context context = contexts[index];
  const Token& last = tokens[spans[index].first_row + spans[index].tokens - 1];
  const int shift = last.positions[0] - last.index;  // after an image, positions lag behind
  pdl_wait();

  const int start = anchors[blockIdx.x] + offset;
  const int lane = lane_index();
  if (lane < width) {
    const int position = start + lane;
    const int later = width - 1 - lane;
    const int cache_row = tables[context.pages_at + position / PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS;
    own_tokens[blockIdx.x * width + lane] = {
        lane ? other_id : first_id, later ? other_id : following, slot, cache_row, position, later,
        {position + shift, position + shift, position + shift}};
  }
  if (lane == 0) {
    own_spans[blockIdx.x] = {int(blockIdx.x) * width, width, start, slot};
    own_contexts[blockIdx.x] = {context.pages_at, blockIdx.x ? context.keys_before : 0.0f};
    if (blockIdx.x == 0) {
      own_contexts[gridDim.x] = {0, 1.0f};
    }
  }
}
