// The main loop and epilogue of one block of gemm/mma.cu or gemm/grouped.cu. Needs their parameters.
//
// A decode step is bound by reading the weights, so memory must stay busy between kernels. With PDL, a block fills its
// pipeline with weights before it waits for the previous kernel, and prefetches later weights into L2 while the
// activations arrive. Without PDL, a block that has loaded its last stage prefetches the next kernel's weights.
#pragma once

#include "gemm/mma_int8.cuh"
#include "gemm/mma_pipeline.cuh"

constexpr int RESIDUAL_STRIPS = Weights::COLUMNS / TILE_ROWS;  // when the input is the residual stream
constexpr int LANE_SQUARES = ceil_div(Weights::COLUMNS, TILE_ROWS * WARP);
constexpr int WARP_TOKENS = ceil_div(TILE_M, WARPS);
using Squares = float[WARP_TOKENS][LANE_SQUARES];

// Evenly spaced runs of cache lines to prefetch into L2.
struct L2Prefetch {
  const u8* bytes;
  int runs;
  int run_lines;
  int run_stride;

  // One wave of blocks shares the work: the grid's first wave with PDL, and its last without.
  __device__ void issue(int wave) const {
    const int all_blocks = gridDim.z * SPLIT_K * gridDim.x;
    const int blocks = min(wave, all_blocks);
    const int first_block = PDL ? 0 : all_blocks - blocks;
    const int block = (blockIdx.z * SPLIT_K + blockIdx.y) * gridDim.x + blockIdx.x - first_block;
    if (block < 0 || block >= blocks) {
      return;
    }
#pragma unroll 1
    for (int run = warp_index() * blocks + block; run < runs; run += WARPS * blocks) {
#pragma unroll 1
      for (int line = lane_index(); line < run_lines; line += WARP) {
        prefetch_to_l2(bytes + u64(run) * run_stride + line * LINE_BYTES);
      }
    }
  }
};

// Global memory for the split-K reduction.
struct SplitKWorkspace {
  float2* sums;   // [SPLIT_K][tokens][rows / SIDES]
  int* counters;  // finished blocks of each output tile; zero between kernels
};

template <class Seg, class Loader = InputLoader<Seg>>
struct Block {
  using SmemStage = Stage<Seg>;
  using Sums = typename SmemStage::Sums;
  static constexpr int K_STEPS = ceil_div(Weights::STRIP_TILES, SmemStage::TILES);
  static constexpr int DEPTH = Seg::DEPTH;
  static constexpr int PRELOADED_STAGES = !PDL ? 0 : DEPTH < MAX_PRELOADED ? DEPTH : MAX_PRELOADED;
  static constexpr int PAIRS = Seg::BLOCK_STRIPS * SIDE_ROWS;  // pairs of rows g and g + 8
  // In each iteration of the epilogue a thread has one pair of one token. BATCH iterations issue their loads together.
  static constexpr int ITERS = ceil_div(TILE_M * PAIRS, THREADS);
  static constexpr int BATCH = ceil_div(ITERS, ceil_div(ITERS, 6));
  using Prepared = typename Epilogue::Prepared[BATCH];

  struct Shared {
    union {
      SmemStage pipeline[DEPTH];
      float2 sums[WARPS_K][TILE_M][PAIRS + 1];
    };
    float scales[TILE_M];
  };
  static_assert(sizeof(Shared) <= SHARED_BYTES && DEPTH >= 2);

  const MatrixSlice slice;
  const Inputs inputs;
  const Outputs outputs;
  const SplitKWorkspace split_k;
  const int first_token = blockIdx.x * TILE_M;
  Shared& shared = shared_memory<Shared>();
  const int tokens = TILE_M == 1 ? 1 : min(TILE_M, inputs.tokens - first_token);

  // Loads the sums of squares of the warp's tokens. They are requested before the activations and summed after them.
  __device__ void load_squares(Squares& squares) const {
#pragma unroll
    for (int i = 0; i < WARP_TOKENS; ++i) {
      const int token = i * WARPS + warp_index();
      const float* row = inputs.squares + (first_token + token) * RESIDUAL_STRIPS;
#pragma unroll
      for (int j = 0; j < LANE_SQUARES; ++j) {
        const int strip = j * WARP + lane_index();
        squares[i][j] = inputs.squares && token < tokens && strip < RESIDUAL_STRIPS ? row[strip] : 0.0f;
      }
    }
  }

  // Computes each token's 1 / RMS, which completes the fused norm.
  __device__ void find_scales(const Squares& squares) const {
#pragma unroll
    for (int i = 0; i < WARP_TOKENS; ++i) {
      float sum = 0.0f;
#pragma unroll
      for (int j = 0; j < LANE_SQUARES; ++j) {
        sum += squares[i][j];
      }
      const int token = i * WARPS + warp_index();
      const float scale = rsqrtf(warp_sum(sum) * (1.0f / Weights::COLUMNS) + inputs.eps);
      if (token < tokens && lane_index() == 0) {
        shared.scales[token] = inputs.squares ? scale : 1.0f;
      }
    }
  }

  // Accumulates this warp's tiles of one pipeline stage.
  __device__ static void multiply(const SmemStage& stage, int k_step, Sums& sums) {
#pragma unroll
    for (int iter = 0; iter < SmemStage::TILES / WARPS_K; ++iter) {
      const int tile = iter * WARPS_K + warp_k();
      if (SmemStage::EVEN_K || k_step * SmemStage::TILES + tile < Weights::STRIP_TILES) {
        stage.multiply_tile(tile, sums);
      }
    }
  }

  // Stores each warp's accumulators in shared memory, over the pipeline.
  __device__ void store_to_smem(const Sums& sums) const {
    __syncthreads();
#pragma unroll
    for (int strip = 0; strip < SmemStage::WARP_STRIPS; ++strip) {
#pragma unroll
      for (int i = 0; i < TOKEN_TILES * 2; ++i) {
        const int token = i / 2 * MMA_TOKENS + lane_index() % ROW_LANES * 2 + i % 2;
        const int pair = (SmemStage::warp_first_strip() + strip) * SIDE_ROWS + lane_index() / ROW_LANES;
        if (token < TILE_M) {
          const float(&fragment)[4] = sums[strip][i / 2];
          shared.sums[warp_k()][token][pair] = make_float2(fragment[i % 2], fragment[2 + i % 2]);
        }
      }
    }
    __syncthreads();
  }

  __device__ OutputCoord coord_of(int iter) const {
    const u32 item = iter * THREADS + threadIdx.x;
    const int token = item / PAIRS;
    const int strip = item % PAIRS / SIDE_ROWS;
    const int g = item % SIDE_ROWS;
    return {first_token + token, slice.first_strip + strip, g, token < tokens && strip < slice.strips};
  }

  __device__ void prepare(int first_iter, Prepared& prepared) const {
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      prepared[i] = Epilogue::prepare(outputs, coord_of(first_iter + i));
    }
  }

  __device__ float2 block_sum(OutputCoord coord) const {
    const int pair = (coord.strip - slice.first_strip) * SIDE_ROWS + coord.g;
    float2 sum = {};
#pragma unroll
    for (int warp = 0; warp < WARPS_K; ++warp) {
      const float2 part = shared.sums[warp][coord.token - first_token][pair];
      sum.x += part.x;
      sum.y += part.y;
    }
    return sum;
  }

  __device__ float2* split_sum(int split, OutputCoord coord) const {
    const int row = split * inputs.tokens + coord.token;
    return split_k.sums + (row * (Weights::ROWS / SIDES) + coord.strip * SIDE_ROWS + coord.g);
  }

  // Stores this block's split-K partial sums. Returns whether it is the last block of its output tile to do so.
  __device__ bool arrive_last() const {
#pragma unroll BATCH
    for (int iter = 0; iter < ITERS; ++iter) {
      const OutputCoord coord = coord_of(iter);
      if (coord.valid) {
        *split_sum(blockIdx.y, coord) = block_sum(coord);
      }
    }
    __syncthreads();
    bool last = false;
    if (threadIdx.x == 0) {
      int* counters = split_k.counters + blockIdx.z * gridDim.x + blockIdx.x;
      __threadfence();
      last = atomicAdd(counters, 1) == SPLIT_K - 1;
      if (last) {
        __threadfence();
        *counters = 0;
      }
    }
    return __syncthreads_or(last);
  }

  __device__ float2 total(OutputCoord coord) const {
    if constexpr (SPLIT_K == 1) {
      return coord.valid ? block_sum(coord) : float2{};
    }
    float2 sum = {};
#pragma unroll
    for (int split = 0; split < SPLIT_K; ++split) {
      const float2 part = coord.valid ? __ldcg(split_sum(split, coord)) : float2{};
      sum.x += part.x;
      sum.y += part.y;
    }
    return sum;
  }

  __device__ void finish(int first_iter, const Prepared& prepared) const {
    float2 totals[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      totals[i] = total(coord_of(first_iter + i));
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const OutputCoord coord = coord_of(first_iter + i);
      const float scale = Epilogue::APPLIES_NORM && coord.valid ? shared.scales[coord.token - first_token] : 1.0f;
      const float factor = scale * SmemStage::SUMS_GAIN;
      Epilogue::finish(outputs, coord, prepared[i], {totals[i].x * factor, totals[i].y * factor});
    }
  }

  // `wave` is the number of blocks that the GPU runs at once.
  __device__ void run(const L2Prefetch& prefetch, int wave) const {
    const int first = SPLIT_K == 1 ? 0 : blockIdx.y * K_STEPS / SPLIT_K;
    const int k_steps = SPLIT_K == 1 ? K_STEPS : (blockIdx.y + 1) * K_STEPS / SPLIT_K - first;
    WeightLoader<Seg> weight_loader(slice, first);
    Loader input_loader(inputs, first_token, tokens, first);
    // Step i is cp.async group i, except that the weights loaded before the PDL wait are all in group 0.
#pragma unroll 1
    for (int i = 0; i < min(PRELOADED_STAGES, k_steps); ++i) {
      weight_loader.load_stage(shared.pipeline[i]);
    }
    pdl_launch_dependents();
    pdl_wait();
    Squares squares;
    if constexpr (Epilogue::APPLIES_NORM) {
      load_squares(squares);
    }
#pragma unroll 1
    for (int i = 0; i < DEPTH; ++i) {
      if (i < k_steps) {
        input_loader.load_stage(shared.pipeline[i]);
      }
      if (i >= PRELOADED_STAGES && i < k_steps) {
        weight_loader.load_stage(shared.pipeline[i]);
      }
      if (i < DEPTH - 1) {  // the loop below commits the last
        cp_async_commit();
      }
    }
    Prepared prepared;
    if constexpr (ITERS == 1) {  // more iterations would hold too many registers through the main loop
      prepare(0, prepared);
    }
    if constexpr (PDL) {
      prefetch.issue(wave);
    }
    if constexpr (Epilogue::APPLIES_NORM) {
      find_scales(squares);
    }

    Sums sums = {};
    const int last_load = max(k_steps - DEPTH, 0);
#pragma unroll 1
    for (int i = 0, stage = 0; i < k_steps; ++i) {
      cp_async_wait<DEPTH - 2>();
      __syncthreads();
      if (i > 0 && i <= last_load) {
        SmemStage& free_stage = shared.pipeline[stage == 0 ? DEPTH - 1 : stage - 1];
        weight_loader.load_stage(free_stage);
        input_loader.load_stage(free_stage);
      }
      cp_async_commit();
      if (!PDL && i == min(last_load + 1, k_steps - 1)) {
        prefetch.issue(wave);
      }
      multiply(shared.pipeline[stage], first + i, sums);
      stage = stage + 1 == DEPTH ? 0 : stage + 1;
    }

    if constexpr (ITERS > 1) {
      prepare(0, prepared);
    }
    store_to_smem(sums);
    if (SPLIT_K > 1 && !arrive_last()) {
      return;
    }
#pragma unroll 1
    for (int iter = 0; iter < ITERS; iter += BATCH) {
      if (iter > 0) {
        prepare(iter, prepared);
      }
      finish(iter, prepared);
    }
  }
};
