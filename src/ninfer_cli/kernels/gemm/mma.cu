// Mixed-input GEMM on mma.sync: weight tiles are dequantised in registers and fed to the tensor cores. M counts tokens,
// N the matrix's rows and K its columns. With one token this is the GEMV of a decode step.
//
// Parameters: Weights, Epilogue, TILE_M (tokens a block), WARPS_N, SPLIT_K, BLOCKS_PER_SM, PDL,
// MAX_PRELOADED (the stages of weights that may be loaded before the PDL wait).
// Grid: (M / TILE_M, SPLIT_K, blocks along N).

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
