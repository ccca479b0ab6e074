// Multiplies a few tokens by a matrix, decoding its tiles straight into tensor cores.
//
// Parameters: Weights, Epilogue, TILE_M (a block's most), WARPS_N, SPLIT_K, BLOCKS_PER_SM (blocks to a multiprocessor),
// PDL (whether kernels do).
// Grid: (tokens / TILE_M, SPLIT_K, shares of the matrix). SPLIT_K blocks divide the columns of a share.

#include "gemm/mma_block.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    gemm_mma(const u8* weights, const bf16* input, int input_stride, int tokens, const float* input_squares, float eps,
            void* output, int output_stride, const float* factor, bf16* normed, float* squares, float2* split_sums,
            int* counters, const u8* prefetch, int runs, int run_lines, int run_stride, int wave,
            const u8* int8_inputs) {
  const Inputs inputs = {input, input_stride, tokens, input_squares, eps, int8_inputs};
  const Outputs outputs = {output, output_stride, factor, normed, squares};
  Weights::with_slice(weights, blockIdx.z, [&](auto segment, MatrixSlice slice) {
    const Block<decltype(segment)> block = {slice, inputs, outputs, {split_sums, counters}};
    block.run({prefetch, runs, run_lines, run_stride}, wave);
  });
}
