// Mixed-input GEMM on Hopper's wgmma: weight tiles are dequantised into the registers of operand A.
//
// Parameters: Weights, Epilogue (a store), TILE_M (tokens a block), BLOCKS_PER_SM.
// Grid: (M / TILE_M, split-K, blocks along N). Split s writes its partial sums from row s * M of the output.
//
// Each warp has one strip, and refills its own part of the pipeline by TMA. The last warp to finish a stage refills the
// activations, which all share. So a warp waits for another only when it is the whole pipeline ahead.

#include "gemm/strip_stores.cuh"
#include "gemm/tma_tiles.cuh"
#include "gemm/wgmma_operands.cuh"

constexpr int WARPS = THREADS / WARP;
constexpr int FRAGMENTS = TILE_M / FRAGMENT_TOKENS;
// While two sets of accumulators fit in registers, codes are multiplied exactly and scaled afterwards. Otherwise
// weights are rounded to bf16, as they are for cuBLAS.
constexpr bool EXACT = TILE_M <= 64;
// A thread's registers beyond its accumulators. With many, it decodes the next tile while its wgmma runs. With few, it
// holds only half a tile's operands.
constexpr int SPARE_REGISTERS = 65536 / (THREADS * BLOCKS_PER_SM) - (EXACT ? 2 : 1) * 4 * FRAGMENTS;
constexpr bool DECODES_AHEAD = SPARE_REGISTERS >= 64;
constexpr bool HALF_TILE_OPERANDS = !EXACT && SPARE_REGISTERS < 48;

using Sums = float[FRAGMENTS][4];

template <class Seg>
struct Block {
  using Format = typename Seg::Format;
  using Range = TileRange<Format>;
  static constexpr int TILES = Seg::STAGE_TILES;
  static constexpr int DEPTH = Seg::DEPTH;
  static constexpr int K_STEPS = Weights::STRIP_TILES / TILES;
  static constexpr int STAGE_BYTES = Range::bytes(TILES);  // for one strip
  static constexpr int STRIPS = Seg::STRIPS < WARPS ? Seg::STRIPS : WARPS;
  static constexpr int PARTS = HALF_TILE_OPERANDS ? HALVES : EXACT ? Format::GROUPS : 1;
  static_assert(Seg::BLOCK_STRIPS == WARPS && Weights::COLUMNS % (TILES * TILE_COLUMNS) == 0);

  struct Pipeline {
    SwizzledTile<TILE_M> inputs[DEPTH][TILES];
    u8 tiles[DEPTH][STRIPS][STAGE_BYTES];
  };

  struct Shared {
    union {
      Pipeline pipeline;
      float sums[TILE_M][WARPS * TILE_ROWS + 4];  // padded, so that a fragment's tokens fall in different banks
    };
    Mbarrier barriers[DEPTH];
    u32 warps_done[DEPTH];
  };
  static_assert(sizeof(Shared) + SWIZZLE_BYTES <= SHARED_BYTES);

  const MatrixSlice slice;
  const SwizzledInputs inputs;
  Shared& shared = swizzled_memory<Shared>();
  const int warp = __shfl_sync(ALL_LANES, warp_index(), 0);  // the shuffle tells the compiler that it is warp-uniform
  const bool has_strip = Seg::STRIPS % WARPS == 0 || warp < slice.strips;
  const int first_token = blockIdx.x * TILE_M;
  const int tokens = min(TILE_M, inputs.tokens - first_token);
  const int first_k_step = blockIdx.y * K_STEPS / gridDim.y;
  const int k_steps = (blockIdx.y + 1) * K_STEPS / gridDim.y - first_k_step;

  __device__ void load_weights(int k_step, int stage) const {
    if (has_strip) {
      const u8* strip = slice.bytes + warp * Range::bytes(Weights::STRIP_TILES);
      tma_load_tiles<Format, TILES>(shared.barriers[stage], shared.pipeline.tiles[stage][warp], strip,
                                    (first_k_step + k_step) * TILES);
    }
  }

  __device__ void load_inputs(int k_step, int stage) const {
    const int bytes = tokens * SWIZZLE_COLUMNS * sizeof(bf16);
    shared.barriers[stage].arrive_expect_tx(TILES * bytes);
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
      const bf16* source = inputs.row((first_k_step + k_step) * TILES + tile, first_token);
      shared.barriers[stage].tma_load(&shared.pipeline.inputs[stage][tile], source, bytes);
    }
  }

  __device__ void prologue() const {
    if (threadIdx.x < DEPTH) {
      shared.barriers[threadIdx.x].init(slice.strips + 1);
      shared.warps_done[threadIdx.x] = 0;
    }
    __syncthreads();
    const int prologue_steps = min(DEPTH, k_steps);
    for (int k_step = 0; k_step < prologue_steps && lane_index() == 0; ++k_step) {
      load_weights(k_step, k_step);
    }
    pdl_launch_dependents();
    pdl_wait();
    for (int k_step = 0; k_step < prologue_steps && threadIdx.x == 0; ++k_step) {
      load_inputs(k_step, k_step);
    }
  }

  // `index` counts the parts of a stage.
  __device__ Operands<PARTS, EXACT> decode(int stage, int index) const {
    if (!has_strip) {
      return {};
    }
    const Tile tile = Range::decode(shared.pipeline.tiles[stage][warp], index / PARTS, lane_index());
    return Operands<PARTS, EXACT>::of(tile, index % PARTS);
  }

  __device__ void multiply(int stage, Sums& sums, Sums& unscaled) const {
    Sums& products = EXACT ? unscaled : sums;
    Operands<PARTS, EXACT> operands[TILES * PARTS];
#pragma unroll
    for (int i = 0; i < TILES * PARTS; ++i) {
      if (i == 0 || !DECODES_AHEAD) {
        operands[i] = decode(stage, i);
      }
      operands[i].start(products, SmemDescriptor::of(&shared.pipeline.inputs[stage][i / PARTS]), i % PARTS);
      if (i + 1 < TILES * PARTS && DECODES_AHEAD) {
        operands[i + 1] = decode(stage, i + 1);
        fence_registers(operands[i + 1].fragments);
      }
      operands[i].finish(sums, unscaled);
    }
  }

  // The sums go through shared memory, so that neighbouring threads store neighbouring strips of one token.
  __device__ void finish(const Sums& sums, const StripOutputs& outputs) const {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < FRAGMENTS * 4; ++i) {
      const int token = i / 4 * FRAGMENT_TOKENS + lane_index() % ROW_LANES * 2 + i % 2;
      const int row = warp * TILE_ROWS + i % 4 / 2 * SIDE_ROWS + lane_index() / ROW_LANES;
      shared.sums[token][row] = EXACT ? sums[i / 4][i % 4] * GAIN : sums[i / 4][i % 4];
    }
    __syncthreads();
    const int strip = threadIdx.x % WARPS;
#pragma unroll 2
    for (int token = threadIdx.x / WARPS; token < tokens && strip < slice.strips; token += WARP) {
      const float* own = shared.sums[token] + strip * TILE_ROWS;
      const int row = blockIdx.y * inputs.tokens + first_token + token;
      outputs.store(Epilogue{}, row, slice.first_strip + strip, Vector::load(own), Vector::load(own + SIDE_ROWS));
    }
  }

  __device__ void run(const StripOutputs& outputs) const {
    prologue();
    Sums sums = {};
    Sums unscaled = {};
#pragma unroll 1
    for (int k_step = 0, stage = 0, phase = 0; k_step < k_steps; ++k_step) {
      shared.barriers[stage].wait(phase);
      multiply(stage, sums, unscaled);
      __syncwarp();
      if (k_step + DEPTH < k_steps && lane_index() == 0) {
        load_weights(k_step + DEPTH, stage);
        if (atomicAdd(shared.warps_done + stage, 1u) % WARPS == WARPS - 1) {
          load_inputs(k_step + DEPTH, stage);
        }
      }
      phase += stage + 1 == DEPTH;
      stage = stage + 1 == DEPTH ? 0 : stage + 1;
    }
    finish(sums, outputs);
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    gemm_wgmma(const u8* weights, bf16* input, int tokens, void* output, int output_stride, bf16* swizzled_copy) {
  Weights::with_slice(weights, blockIdx.z, [&](auto segment, MatrixSlice slice) {
    const Block<decltype(segment)> block = {slice, {input, tokens}};
    block.run({output, output_stride, {swizzled_copy, tokens}});
  });
}
