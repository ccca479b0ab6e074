// The grouped GEMM of gemm/grouped.cu on Hopper's wgmma.
//
// Parameters: Weights (one expert's), HAS_SHARED, SharedWeights, GATHERS and CACHED, as in gemm/grouped.cu; Activation,
// BIASED, TILE_M (the most pairs of a group), and the pipeline's DEPTH, STAGE_TILES and STRIP_BYTES (of a strip in a
// stage).
// Grid: (at most one block an SM). Blocks take *items* in turn: BLOCK_STRIPS strips for one group.
//
// The last warpgroup loads, and runs on into the next item while the others multiply and store. The inputs' columns are
// in the order of gemm/swizzled_inputs.cuh. If GATHERS the matrix is a gate and an up, whose SwiGLU is stored so too.

#include "gemm/tma_tiles.cuh"
#include "gemm/wgmma_operands.cuh"
#include "moe/cache.cuh"
#include "moe/common.cuh"

constexpr int GROUP_WARPS = WARPGROUP / WARP;
constexpr int CONSUMERS = THREADS / WARPGROUP - 1;
constexpr int BLOCK_STRIPS = CONSUMERS * GROUP_WARPS;
constexpr int STRIPS = Weights::ROWS / TILE_ROWS;
constexpr int BLOCKS_N = ceil_div(STRIPS, BLOCK_STRIPS);
constexpr bool EVEN_N = STRIPS % BLOCK_STRIPS == 0;  // otherwise the last block repeats a strip, and does not store it
constexpr int ROW_THREADS = SWIZZLE_COLUMNS / VECTOR;  // the producers that copy a row
constexpr int ITER_ROWS = WARPGROUP / ROW_THREADS;
constexpr int OUTPUT_WIDTH = GATHERS ? Weights::ROWS / 2 : Weights::ROWS;
// Small groups are bound by dequantising, so their codes are multiplied exactly and scaled afterwards. Large ones have
// no registers for that: their weights are rounded to bf16, and the producers hand over registers.
constexpr bool EXACT = TILE_M <= 64;
constexpr bool DECODES_AHEAD = TILE_M <= 32;
constexpr bool TRADES_REGISTERS = TILE_M > 32;
constexpr int PRODUCER_REGISTERS = 32;
constexpr int CONSUMER_REGISTERS = 112;
constexpr int FRAGMENTS_STEP = TILE_M <= 32 ? 1 : 2;  // between the widths of wgmma that a group may take
constexpr int MIN_FRAGMENTS = EXACT ? FRAGMENTS_STEP : 4;
static_assert(BLOCK_STRIPS <= ITER_ROWS && STRIPS % GROUP_WARPS == 0);

struct Shared {
  SwizzledTile<TILE_M> inputs[DEPTH][STAGE_TILES];
  u8 tiles[DEPTH][BLOCK_STRIPS][STRIP_BYTES];
  Mbarrier full[DEPTH];
  Mbarrier empty[DEPTH];
};
static_assert(sizeof(Shared) + SWIZZLE_BYTES <= SHARED_BYTES);

// A place in the pipeline.
struct Cursor {
  int stage;
  int phase;

  __device__ void advance() {
    phase ^= stage + 1 == DEPTH;
    stage = stage + 1 == DEPTH ? 0 : stage + 1;
  }
};

struct Producer {
  static constexpr u32 NO_ROW = ~0u;

  const int* members;
  const bf16* input;
  Shared& shared = swizzled_memory<Shared>();
  const int row = threadIdx.x % WARPGROUP / ROW_THREADS;
  const int run = threadIdx.x % ROW_THREADS;
  Cursor cursor = {0, 1};  // the first pass through the stages waits for nothing
  u32 offsets[TILE_M / ITER_ROWS];  // of this thread's runs in the input; NO_ROW past the group's end

  __device__ void find_rows(Group group) {
#pragma unroll
    for (int i = 0; i < TILE_M / ITER_ROWS; ++i) {
      const int pair = i * ITER_ROWS + row;
      offsets[i] = NO_ROW;
      if (pair < group.pairs) {
        offsets[i] = (GATHERS ? members[group.members + pair] : group.first + pair) * (Weights::COLUMNS / VECTOR) + run;
      }
    }
  }

  // The first thread of each row also loads a strip.
  template <class Seg>
  __device__ void load(MatrixSlice slice) {
    using Format = typename Seg::Format;
    constexpr int TILES = Seg::STAGE_TILES;
    const int strip = EVEN_N ? row : min(row, slice.strips - 1);
    const u8* weights = slice.bytes + strip * TileRange<Format>::bytes(Weights::STRIP_TILES);
#pragma unroll 1
    for (int k_step = 0; k_step < Weights::STRIP_TILES / TILES; ++k_step, cursor.advance()) {
      Mbarrier& full = shared.full[cursor.stage];
      shared.empty[cursor.stage].wait(cursor.phase);
      if (run == 0 && row < BLOCK_STRIPS) {
        tma_load_tiles<Format, TILES>(full, shared.tiles[cursor.stage][row], weights, k_step * TILES);
      }
#pragma unroll
      for (int i = 0; i < TILE_M / ITER_ROWS; ++i) {
        const bf16* source = input + u64(offsets[i] + k_step * TILES * ROW_THREADS) * VECTOR;
#pragma unroll
        for (int tile = 0; tile < TILES; ++tile) {
          if (offsets[i] != NO_ROW) {
            cp_async(shared.inputs[cursor.stage][tile].run(row, run) + i * WARPGROUP, source + tile * TILE_COLUMNS);
          }
        }
      }
      full.arrive_after_cp_async();
    }
  }
};

// A wgmma multiplies a *quad* of four strips. Each warp takes one strip, unless GATHERS: then warp w takes outputs 2w
// and 2w + 1 of every strip, which are neighbours in the order of the next GEMM's inputs.
struct Consumer {
  bf16* output;
  const float* biases;
  Shared& shared = swizzled_memory<Shared>();
  const int quad = threadIdx.x / WARPGROUP;
  const int warp = warp_index() % GROUP_WARPS;
  Cursor cursor = {};

  static constexpr int PAIR_LANES = 2 * ROW_LANES;
  const int strip = quad * GROUP_WARPS + (GATHERS ? lane_index() / PAIR_LANES : warp);
  const int lane = GATHERS ? warp * PAIR_LANES + lane_index() % PAIR_LANES : lane_index();  // in that strip's tiles

  // `index` counts the parts of the warp's tiles in the stage.
  template <class Format, int PARTS>
  __device__ Operands<PARTS, EXACT> decode(int index) const {
    const Tile tile = TileRange<Format>::decode(shared.tiles[cursor.stage][strip], index / PARTS, lane);
    return Operands<PARTS, EXACT>::of(tile, index % PARTS);
  }

  template <class Seg, int FRAGMENTS>
  __device__ void multiply_stage(float (&sums)[FRAGMENTS][4], float (&unscaled)[FRAGMENTS][4]) const {
    using Format = typename Seg::Format;
    constexpr int PARTS = EXACT ? Format::GROUPS : 1;
    constexpr int COUNT = Seg::STAGE_TILES * PARTS;
    auto& products = EXACT ? unscaled : sums;
    Operands<PARTS, EXACT> operands[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      if (i == 0 || !DECODES_AHEAD) {
        operands[i] = decode<Format, PARTS>(i);
      }
      operands[i].start(products, SmemDescriptor::of(&shared.inputs[cursor.stage][i / PARTS]), i % PARTS);
      if (i + 1 < COUNT && DECODES_AHEAD) {
        operands[i + 1] = decode<Format, PARTS>(i + 1);
        fence_registers(operands[i + 1].fragments);
      }
      operands[i].finish(sums, unscaled);
    }
  }

  // Transposes a fragment, so that four neighbouring lanes store neighbouring columns of one pair's row.
  __device__ void store(const float (&fragment)[4], float2 bias, bf16* row, bool valid) const {
    constexpr float SCALE = EXACT ? GAIN : 1.0f;
    float sums[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      sums[i] = BIASED ? fmaf(fragment[i], SCALE, i < 2 ? bias.x : bias.y) : fragment[i] * SCALE;
    }
    const int c = lane_index() % ROW_LANES;
    if constexpr (GATHERS) {
      const u32 products =
          movmatrix_trans(pack_bf16x2(Activation::join(sums[0], sums[2]), Activation::join(sums[1], sums[3])));
      if (valid) {
        store_as(row + (quad * GROUP_WARPS + warp) * SIDE_ROWS + 2 * c, products);
      }
    } else {
      const u32 top = movmatrix_trans(pack_bf16x2(sums[0], sums[1]));
      const u32 bottom = movmatrix_trans(pack_bf16x2(sums[2], sums[3]));
      const u32 other = __shfl_xor_sync(ALL_LANES, c % 2 ? top : bottom, 1);
      if (valid) {
        store_as(row + (quad * GROUP_WARPS + warp) * TILE_ROWS + c % 2 * SIDE_ROWS + c / 2 * 4,
                 c % 2 ? make_uint2(other, bottom) : make_uint2(top, other));
      }
    }
  }

  // Uses the narrowest wgmma that covers the group, from FEWEST fragments on. Each gives a pair the same sums.
  template <class Seg, int FEWEST, int FRAGMENTS = TILE_M / FRAGMENT_TOKENS>
  __device__ void multiply(Group group, int block_n) {
    if constexpr (FRAGMENTS > FEWEST) {
      if (group.pairs <= (FRAGMENTS - FRAGMENTS_STEP) * FRAGMENT_TOKENS) {
        return multiply<Seg, FEWEST, FRAGMENTS - FRAGMENTS_STEP>(group, block_n);
      }
    }
    float sums[FRAGMENTS][4] = {};
    float unscaled[FRAGMENTS][4] = {};
#pragma unroll 1
    for (int k_step = 0; k_step < Weights::STRIP_TILES / Seg::STAGE_TILES; ++k_step, cursor.advance()) {
      shared.full[cursor.stage].wait(cursor.phase);
      fence_proxy_async();
      multiply_stage<Seg>(sums, unscaled);
      shared.empty[cursor.stage].arrive_as_warp();
    }
    if (!EVEN_N && block_n * BLOCK_STRIPS + strip >= STRIPS) {
      return;
    }
    const float* own = biases + group.expert * Weights::ROWS + (block_n * BLOCK_STRIPS + strip) * TILE_ROWS;
    const float2 bias = BIASED ? make_float2(own[lane / ROW_LANES], own[SIDE_ROWS + lane / ROW_LANES]) : float2{};
    const int g = lane_index() / ROW_LANES;
    bf16* row = output + u64(group.first + g) * OUTPUT_WIDTH + block_n * BLOCK_STRIPS * (OUTPUT_WIDTH / STRIPS);
#pragma unroll
    for (int i = 0; i < FRAGMENTS; ++i) {
      store(sums[i], bias, row + i * FRAGMENT_TOKENS * OUTPUT_WIDTH, i * FRAGMENT_TOKENS + g < group.pairs);
    }
  }
};

// Calls visit(group, block along N) for each of this block's items.
template <class Visit>
__device__ inline void for_items(const Group* groups, int max_groups, Visit visit) {
  for (u32 item = blockIdx.x; item < max_groups * BLOCKS_N; item += gridDim.x) {
    const Group group = groups[item / BLOCKS_N];
    if (group.pairs == 0) {
      return;
    }
    visit(group, item % BLOCKS_N);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    gemm_grouped_wgmma(const u8* experts, int expert_stride, const u8* shared_expert, const Group* groups,
                       int max_groups, const int* members, const bf16* input, bf16* output, const float* biases) {
  Shared& shared = swizzled_memory<Shared>();
  if (threadIdx.x < DEPTH) {
    shared.full[threadIdx.x].init(WARPGROUP + BLOCK_STRIPS);
    shared.empty[threadIdx.x].init(CONSUMERS * GROUP_WARPS);
  }
  __syncthreads();
  pdl_wait();
  pdl_launch_dependents();

  if (threadIdx.x >= CONSUMERS * WARPGROUP) {
    if constexpr (TRADES_REGISTERS) {
      setmaxnreg_dec<PRODUCER_REGISTERS>();
    }
    Producer producer = {members, input};
    for_items(groups, max_groups, [&](Group group, int block_n) {
      producer.find_rows(group);
      auto load = [&](auto segment, MatrixSlice slice) { producer.load<decltype(segment)>(slice); };
      if (HAS_SHARED && group.expert == SHARED_EXPERT) {
        SharedWeights::with_slice(shared_expert, block_n, load);
      } else {
        Weights::with_slice(locate<CACHED>(experts, expert_stride, group.expert).device, block_n, load);
      }
    });
    cp_async_commit();
    cp_async_wait<0>();
  } else {
    if constexpr (TRADES_REGISTERS) {
      setmaxnreg_inc<CONSUMER_REGISTERS>();
    }
    Consumer consumer = {output, biases};
    for_items(groups, max_groups, [&](Group group, int block_n) {
      if (HAS_SHARED && group.expert == SHARED_EXPERT) {
        SharedWeights::with_slice(nullptr, 0, [&](auto segment, MatrixSlice) {
          consumer.multiply<decltype(segment), TILE_M / FRAGMENT_TOKENS>(group, block_n);
        });
      } else {
        Weights::with_slice(nullptr, 0, [&](auto segment, MatrixSlice) {
          consumer.multiply<decltype(segment), MIN_FRAGMENTS>(group, block_n);
        });
      }
    });
  }
}
