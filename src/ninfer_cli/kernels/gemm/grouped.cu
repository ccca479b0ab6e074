// Grouped GEMM for MoE: multiplies each group of sorted (token, expert) pairs by its expert's matrix.
//
// Parameters: as gemm/mma.cu, with Weights for one expert, SPLIT_K 1 and PDL false; CACHED.
// Grid: (blocks along N, groups).

#include "moe/cache.cuh"
#include "moe/common.cuh"
#include "gemm/mma_block.cuh"

static_assert(SPLIT_K == 1 && !PDL);

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    gemm_grouped(const u8* experts, int expert_stride, const Group* groups, const bf16* input, int input_stride,
                 bf16* output, int output_stride) {
  pdl_wait();
  const Group group = groups[blockIdx.y];
  if (group.pairs == 0) {
    return;
  }
  const Inputs inputs = {input, input_stride, group.first + group.pairs};
  const u8* expert = locate<CACHED>(experts, expert_stride, group.expert).device;
  Weights::with_slice(expert, blockIdx.x, [&](auto segment, MatrixSlice slice) {
    const Block<decltype(segment)> block = {slice, inputs, {output, output_stride}, {}, group.first};
    block.run({}, 0);
  });
}
