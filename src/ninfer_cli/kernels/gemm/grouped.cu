// Grouped GEMM for MoE: multiplies each group of sorted (token, expert) pairs by its expert's matrix.
//
// Parameters: as gemm/mma.cu, with Weights for one expert, and SPLIT_K 1; HAS_SHARED and SharedWeights, which
// differ from Weights only in format; GATHERS (whether the input's rows are tokens rather than sorted pairs); CACHED;
// PAIRED (whether the epilogue joins a gate and an up). A Biased epilogue reads its expert's row of `biases`.
// Grid: (blocks along N, groups).
//
// The up projection has no PDL, and so lets later kernels start only once the groups are known. They may read those
// before their own wait.

#include "moe/cache.cuh"
#include "moe/common.cuh"
#include "gemm/mma_block.cuh"

static_assert(SPLIT_K == 1 && !(PDL && GATHERS));

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    gemm_grouped(const u8* experts, int expert_stride, const u8* shared_expert, const Group* groups, int max_groups,
                 const int* members, const bf16* input, bf16* output, const float* biases) {
  if constexpr (!PDL) {
    pdl_wait();
  }
  const Group group = groups[blockIdx.y];
  if (group.pairs == 0) {
    pdl_wait();
    return;
  }
  Inputs inputs = {input, Weights::COLUMNS, group.first + group.pairs};
  inputs.rows = members + group.members;
  const Outputs outputs = {output, PAIRED ? Weights::ROWS / 2 : Weights::ROWS, biases + group.expert * Weights::ROWS};
  auto multiply = [&](auto segment, MatrixSlice slice) {
    using Seg = decltype(segment);
    if constexpr (GATHERS) {
      Block<Seg, GatheringLoader<Seg>>{slice, inputs, outputs, {}, group.first}.run({}, 0);
    } else {
      Block<Seg>{slice, inputs, outputs, {}, group.first}.run({}, 0);
    }
  };
  if (HAS_SHARED && group.expert == SHARED_EXPERT) {
    SharedWeights::with_slice(shared_expert, blockIdx.x, multiply);
  } else {
    Weights::with_slice(locate<CACHED>(experts, expert_stride, group.expert).device, blockIdx.x, multiply);
  }
}
