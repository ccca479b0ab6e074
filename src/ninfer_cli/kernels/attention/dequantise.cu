// Dequantises one slice of a quantised KV cache into pages of operands, for the prefill kernels.
//
// Parameters: KV_HEADS, HEAD_SIZE, KV, RING_PAGES (0).
// Grid: (the slice's pages, KV heads, spans). A thread takes a piece of a row at a time.

#include "attention/kv_cache.cuh"
#include "attention/slice.cuh"

template <class Plane>
__device__ inline void dequantise(operand (&rows)[PAGE_TOKENS][HEAD_SIZE], const typename Plane::Stored& stored,
                                  int valid) {
#pragma unroll 2
  for (u32 task = threadIdx.x; task < min(valid, PAGE_TOKENS) * Plane::PIECES; task += THREADS) {
    const int row = task / Plane::PIECES;
    Plane::dequantise(rows[row], stored, row, task % Plane::PIECES);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    attention_dequantise(const Span* spans, const Context* contexts, const int* tables, const KV::Page* cache,
                         int slice_index, Bf16Kv::Page* buffer) {
  pdl_launch_dependents();
  const Slice slice = {slice_index, int(gridDim.x)};
  const Span span = spans[blockIdx.z];
  const int first_key = slice.first_key() + blockIdx.x * PAGE_TOKENS;
  const int valid = span.start + span.tokens - first_key;
  const int page = valid > 0 ? tables[contexts[blockIdx.z].pages_at + first_key / PAGE_TOKENS] : 0;
  pdl_wait();
  if (valid > 0) {
    const KV::Page& source = cache[page_index(page, blockIdx.y)];
    Bf16Kv::Page& target = buffer[page_index(slice.page_of(blockIdx.z, first_key), blockIdx.y)];
    dequantise<KV::KeyPlane>(target.planes[KEYS_PLANE], source.keys, valid);
    dequantise<KV::ValuePlane>(target.planes[VALUES_PLANE], source.values, valid);
  }
}
