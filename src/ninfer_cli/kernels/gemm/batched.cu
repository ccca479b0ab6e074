// Batched GEMM: multiplies each head of the input's rows by a matrix of its own.
//
// Parameters: as gemm/mma.cu, with Weights for one head, and SPLIT_K 1.
// Grid: (M / TILE_M, heads, blocks along N).

#include "gemm/mma_block.cuh"

static_assert(SPLIT_K == 1);

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    gemm_batched(const u8* weights, int matrix_bytes, const bf16* input, int input_stride, int head_stride, int tokens,
                 bf16* output, int output_stride) {
  const u64 head = blockIdx.y;
  const Inputs inputs = {input + head * head_stride, input_stride, tokens};
  const Outputs outputs = {output + head * Weights::ROWS, output_stride};
  Weights::with_slice(weights + head * matrix_bytes, blockIdx.z, [&](auto segment, MatrixSlice slice) {
    Block<decltype(segment)>{slice, inputs, outputs}.run({}, 0);
  });
}
