// Lists the top-k of each row of DFlash2's logits, for residual/embed.cu. A span's first row lists its anchor.
//
// Parameters: TOKENIZER_SIZE, STRIDE, VOCABULARY.
// Grid: (a span's rows, spans that drew).

#include "draft/head.cuh"
#include "sample/ranking.cuh"

static_assert(sizeof(Ranking) <= SHARED_BYTES);

extern "C" __global__ void __launch_bounds__(THREADS)
    draft_candidates(const Drawer* drawers, const Draw* draws, const float* all_logits, const u64* slice_ranks,
                     const int* ids, const Upcoming* upcoming, Token* candidates, float* candidate_logits) {
  pdl_launch_dependents();
  Ranking& ranking = shared_memory<Ranking>();
  const int slot = draws[drawers[blockIdx.y].first_draw].slot;
  const int row = blockIdx.y * gridDim.x + blockIdx.x;
  const float* logits = all_logits + u64(row) * STRIDE;
  pdl_wait();
  if (blockIdx.x == 0) {
    if (threadIdx.x < CANDIDATES) {
      candidates[row * CANDIDATES + threadIdx.x].id = upcoming[slot].ids[0];
    }
    return;
  }

  ranking.load(slice_ranks + row * SLICES);
  u64 own = 0;
  for (int place = 0; place < CANDIDATES; ++place) {
    const u64 rank = ranking.best();
    own = place == threadIdx.x ? rank : own;
    ranking.strike_out(rank, [&](int index) { return draft_rank(logits[index], index, ids); });
  }
  if (threadIdx.x < CANDIDATES) {
    candidates[row * CANDIDATES + threadIdx.x].id = ranked_token(own, ids);
    candidate_logits[row * CANDIDATES + threadIdx.x] = own ? score_of(own) : minus_infinity();
  }
}
