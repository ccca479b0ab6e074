// Moves the last pages of each long span from the overflow to its ring; see attention/ring.cuh.
//
// Parameters: KV_HEADS, RING_PAGES, PAGE_BYTES (of one KV head).
// Grid: (KV heads, RING_PAGES, spans).

#include "attention/ring.cuh"

constexpr int RUNS = PAGE_BYTES / VECTOR_BYTES;
using Page = uint4[KV_HEADS][RUNS];
static_assert(PAGE_BYTES % VECTOR_BYTES == 0);

extern "C" __global__ void __launch_bounds__(THREADS)
    attention_ring_store(const Span* spans, const Page* __restrict__ overflow, Page* __restrict__ cache) {
  pdl_launch_dependents();
  const Span span = spans[blockIdx.z];
  const int index = max(span.start + span.tokens - 1 - int(blockIdx.y) * PAGE_TOKENS, 0);
  const int source = overflow_page(span, index);
  pdl_wait();
  if (source == IN_RING) {
    return;
  }
#pragma unroll 8
  for (int run = threadIdx.x; run < RUNS; run += THREADS) {
    cache[ring_page(span.slot, index)][blockIdx.x][run] = overflow[source][blockIdx.x][run];
  }
}
