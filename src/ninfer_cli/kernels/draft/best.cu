// Takes the arg max of each row of a drafter's logits as a draft.
//
// Parameters: TOKENIZER_SIZE, STRIDE, VOCABULARY.
// Grid: (a span's rows, spans that drew). Row i gives draft `first + i`.

#include "draft/head.cuh"
#include "sample/ranking.cuh"

static_assert(sizeof(Ranking) <= SHARED_BYTES);

extern "C" __global__ void __launch_bounds__(THREADS)
    draft_best(const Drawer* drawers, const Draw* draws, const u64* slice_ranks, const int* ids, int first,
               Upcoming* upcoming) {
  pdl_launch_dependents();
  Ranking& ranking = shared_memory<Ranking>();
  const int slot = draws[drawers[blockIdx.y].first_draw].slot;
  const int number = first + blockIdx.x;
  pdl_wait();
  ranking.load(slice_ranks + (blockIdx.y * gridDim.x + blockIdx.x) * SLICES);
  const u64 best = ranking.best();
  if (threadIdx.x == 0 && number > 0) {
    upcoming[slot].ids[number] = ranked_token(best, ids);
  }
}
