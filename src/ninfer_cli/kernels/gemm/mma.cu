// Multiplies a few tokens by a matrix, decoding its tiles straight into tensor cores.
//
// Parameters: Weights, Epilogue, TOKENS (a block's most), ROW_WARPS, SPLIT_K, RESIDENT (blocks to a multiprocessor),
// PDL (whether kernels do).
// Grid: (tokens / TOKENS, SPLIT_K, shares of the matrix). SPLIT_K blocks divide the columns of a share.

#include "gemm/mma_block.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    gemm_mma(const u8* weights, const bf16* input, int input_stride, int tokens, const float* input_squares, float eps,
            void* output, int output_stride, const float* factor, bf16* normed, float* squares, float2* split_sums,
            int* arrivals, const u8* upcoming, int runs, int run_lines, int run_stride, int wave,
            const u8* input_bytes) {
  const Inputs inputs = {input, input_stride, tokens, input_squares, eps, input_bytes};
  const Outputs outputs = {output, output_stride, factor, normed, squares};
  Weights::with_slice(weights, blockIdx.z, [&](auto segment, MatrixSlice share) {
    const Block<decltype(segment)> block = {share, inputs, outputs, {split_sums, arrivals}};
    block.run({upcoming, runs, run_lines, run_stride}, wave);
  });
}
