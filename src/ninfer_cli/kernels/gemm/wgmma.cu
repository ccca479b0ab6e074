// Multiplies many tokens by a matrix on Hopper's wgmma, decoding its tiles into the registers that are its operand A.
//
// Parameters: Weights, Epilogue (a store), TOKENS (a block's most), RESIDENT (blocks to a multiprocessor).
// Grid: (tokens / TOKENS, splits, shares of the matrix). Split s writes its sums where token s * tokens would be.
//
// Each warp has one strip, and refills its own part of the ring with a bulk copy. The warp that is the last to leave a
// stage refills the activations, which all share. So no warp waits for another, unless it is a whole ring ahead.

#include "arch/ptx/tma.cuh"
#include "arch/ptx/wgmma.cuh"
#include "gemm/strip_stores.cuh"

constexpr int WARPS = THREADS / WARP;
constexpr int FRAGMENT_TOKENS = 8;
constexpr int FRAGMENTS = TOKENS / FRAGMENT_TOKENS;
constexpr int PRODUCT_FRAGMENTS = FRAGMENTS > 16 ? FRAGMENTS / 2 : FRAGMENTS;  // of one instruction
constexpr int STEP_COLUMNS = 16;
// While there are registers for two sets of sums, codes are multiplied exactly and scaled afterwards. Otherwise weights
// are rounded to bf16, as they are for cuBLAS.
constexpr bool EXACT = TOKENS <= 64;
// What a thread has beside its sums. With many it decodes during its own products, and with few half a tile at a time.
constexpr int SPARE_REGISTERS = 65536 / (THREADS * RESIDENT) - (EXACT ? 2 : 1) * 4 * FRAGMENTS;
constexpr bool DECODES_AHEAD = SPARE_REGISTERS >= 64;
constexpr bool CRAMPED = !EXACT && SPARE_REGISTERS < 48;

using Sums = float[FRAGMENTS][4];

// A lane's share of one of a tile's PARTS, as the A fragment of each step.
template <int PARTS>
struct Operands {
  static constexpr int STEPS = TILE_COLUMNS / STEP_COLUMNS / PARTS;

  u32 fragments[STEPS][4];
  float scales[SIDES];  // if EXACT

  __device__ static Operands of(const Tile& tile, int part) {
    Operands operands = {{}, {tile.scales[part][0], tile.scales[part][1]}};
#pragma unroll
    for (int i = 0; i < 4 * STEPS; ++i) {
      const int pair = part * 4 * STEPS + i;
      const float scale = tile.scales[pair / VECTOR][pair % SIDES] * GAIN;
      operands.fragments[i / 4][i % 4] = EXACT ? tile.pairs[pair] : scaled(tile.pairs[pair], scale);
    }
    return operands;
  }

  // A scale has more bits than an operand, so it comes in two parts.
  __device__ static u32 scaled(u32 pair, float scale) {
    constexpr u32 MINUS_ZEROS = 0x80008000u;
    const u32 high = pack_bf16x2(scale, scale);
    const float rest = scale - low_of(high);
    return fma_x2(pair, high, fma_x2(pair, pack_bf16x2(rest, rest), MINUS_ZEROS));
  }

  // Starts the products with a slab. They replace the sums if EXACT, and are otherwise added to them.
  __device__ void start(Sums& sums, SmemDescriptor slab, int part) {
    fence_registers(sums);
    fence_registers(fragments);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
#pragma unroll
      for (int first = 0; first < FRAGMENTS; first += PRODUCT_FRAGMENTS) {
        const SmemDescriptor place = slab.at(first * FRAGMENT_TOKENS, (part * STEPS + step) * STEP_COLUMNS);
        wgmma_rs<PRODUCT_FRAGMENTS>(sums + first, fragments[step], place, !EXACT || step > 0);
      }
    }
    wgmma_commit();
  }
};

template <class Part>
struct Block {
  using Format = typename Part::Format;
  static constexpr int TILES = Part::STAGE_TILES;
  static constexpr int DEPTH = Part::DEPTH;
  static constexpr int STAGES = Weights::STRIP_TILES / TILES;
  static constexpr int STAGE_BYTES = TILES * Format::BYTES;  // of a strip
  static constexpr int STRIPS = Part::STRIPS < WARPS ? Part::STRIPS : WARPS;
  static constexpr int PARTS = CRAMPED ? HALVES : EXACT ? Format::GROUPS : 1;
  static_assert(Part::BLOCK_STRIPS == WARPS && Weights::COLUMNS % (TILES * TILE_COLUMNS) == 0);

  struct Ring {
    SwizzledTile<TOKENS> inputs[DEPTH][TILES];
    u8 tiles[DEPTH][STRIPS][STAGE_BYTES];
  };

  struct Shared {
    union {
      Ring ring;
      float sums[TOKENS][WARPS * TILE_ROWS + 4];  // padded, so that a fragment's tokens fall in different banks
    };
    Mbarrier arrivals[DEPTH];
    u32 leavers[DEPTH];
  };
  static_assert(sizeof(Shared) + SWIZZLE_BYTES <= SHARED_BYTES);

  const MatrixSlice share;
  const Arranged inputs;
  Shared& shared = swizzled_memory<Shared>();
  const int warp = __shfl_sync(ALL_LANES, warp_index(), 0);  // which tells the compiler that it is uniform
  const bool has_strip = Part::STRIPS % WARPS == 0 || warp < share.strips;
  const int first_token = blockIdx.x * TOKENS;
  const int tokens = min(TOKENS, inputs.tokens - first_token);
  const int first_stage = blockIdx.y * STAGES / gridDim.y;
  const int stages = (blockIdx.y + 1) * STAGES / gridDim.y - first_stage;

  __device__ void request_tiles(int stage, int slot) const {
    if (has_strip) {
      const u8* source = share.bytes + (warp * STAGES + first_stage + stage) * STAGE_BYTES;
      shared.arrivals[slot].arrive_expect_tx(STAGE_BYTES);
      shared.arrivals[slot].tma_load(shared.ring.tiles[slot][warp], source, STAGE_BYTES);
    }
  }

  __device__ void request_inputs(int stage, int slot) const {
    const int bytes = tokens * SWIZZLE_COLUMNS * sizeof(bf16);
    shared.arrivals[slot].arrive_expect_tx(TILES * bytes);
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
      const bf16* source = inputs.row((first_stage + stage) * TILES + tile, first_token);
      shared.arrivals[slot].tma_load(&shared.ring.inputs[slot][tile], source, bytes);
    }
  }

  __device__ void fill_ring() const {
    if (threadIdx.x < DEPTH) {
      shared.arrivals[threadIdx.x].init(share.strips + 1);
      shared.leavers[threadIdx.x] = 0;
    }
    __syncthreads();
    const int early = min(DEPTH, stages);
    for (int stage = 0; stage < early && lane_index() == 0; ++stage) {
      request_tiles(stage, stage);
    }
    pdl_launch_dependents();
    pdl_wait();
    for (int stage = 0; stage < early && threadIdx.x == 0; ++stage) {
      request_inputs(stage, stage);
    }
  }

  // `index` counts the parts of a stage.
  __device__ Operands<PARTS> decode(int slot, int index) const {
    if (!has_strip) {
      return {};
    }
    const u8* tile = shared.ring.tiles[slot][warp] + index / PARTS * Format::BYTES;
    return Operands<PARTS>::of(Format::decode(tile, lane_index()), index % PARTS);
  }

  __device__ void multiply(int slot, Sums& sums, Sums& unscaled) const {
    Sums& products = EXACT ? unscaled : sums;
    Operands<PARTS> operands[TILES * PARTS];
#pragma unroll
    for (int i = 0; i < TILES * PARTS; ++i) {
      if (i == 0 || !DECODES_AHEAD) {
        operands[i] = decode(slot, i);
      }
      operands[i].start(products, SmemDescriptor::of(&shared.ring.inputs[slot][i / PARTS]), i % PARTS);
      if (i + 1 < TILES * PARTS && DECODES_AHEAD) {
        operands[i + 1] = decode(slot, i + 1);
        fence_registers(operands[i + 1].fragments);
      }
      wgmma_wait<0>();
      fence_registers(products);
      fence_registers(operands[i].fragments);
      if constexpr (EXACT) {
#pragma unroll
        for (int j = 0; j < FRAGMENTS * 4; ++j) {
          sums[j / 4][j % 4] = fmaf(unscaled[j / 4][j % 4], operands[i].scales[j % 4 / 2], sums[j / 4][j % 4]);
        }
      }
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
    for (int token = threadIdx.x / WARPS; token < tokens && strip < share.strips; token += WARP) {
      const float* own = shared.sums[token] + strip * TILE_ROWS;
      const int row = blockIdx.y * inputs.tokens + first_token + token;
      outputs.store(Epilogue{}, row, share.first_strip + strip, Vector::load(own), Vector::load(own + SIDE_ROWS));
    }
  }

  __device__ void run(const StripOutputs& outputs) const {
    fill_ring();
    Sums sums = {};
    Sums unscaled = {};
#pragma unroll 1
    for (int stage = 0, slot = 0, round = 0; stage < stages; ++stage) {
      shared.arrivals[slot].wait(round);
      multiply(slot, sums, unscaled);
      __syncwarp();
      if (stage + DEPTH < stages && lane_index() == 0) {
        request_tiles(stage + DEPTH, slot);
        if (atomicAdd(shared.leavers + slot, 1u) % WARPS == WARPS - 1) {
          request_inputs(stage + DEPTH, slot);
        }
      }
      round += slot + 1 == DEPTH;
      slot = slot + 1 == DEPTH ? 0 : slot + 1;
    }
    finish(sums, outputs);
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    gemm_wgmma(const u8* weights, bf16* input, int tokens, void* output, int output_stride, bf16* arranged) {
  Weights::with_slice(weights, blockIdx.z, [&](auto segment, MatrixSlice share) {
    const Block<decltype(segment)> block = {share, {input, tokens}};
    block.run({output, output_stride, {arranged, tokens}});
  });
}
