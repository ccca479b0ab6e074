// The ring in shared memory through which gemm/mma.cu streams a block's strips.
//
// A stage is STAGE_TILES tiles of each strip and the activations of those columns. The warps form ROW_WARPS teams that
// divide the strips; within a team, warp w multiplies tiles w, w + COLUMN_WARPS, and so on. So the order in which a
// token's products are summed depends on COLUMN_WARPS and SPLIT_K, and not on TOKENS or the size of a stage.
#pragma once

constexpr int LINE_BYTES = 128;
constexpr int WARPS = THREADS / WARP;
constexpr int COLUMN_WARPS = WARPS / ROW_WARPS;
constexpr int MMA_TOKENS = 8;
constexpr int TOKEN_TILES = ceil_div(TOKENS, MMA_TOKENS);
constexpr int TILE_RUNS = TILE_COLUMNS / VECTOR;
constexpr int PADDING_FLOATS = 16;

__device__ inline int column_warp() {
  return threadIdx.x / WARP % COLUMN_WARPS;
}

// fp16 has too little range for activations, so a token's values in each tile are divided by a power of two near the
// largest of them. Eight neighbouring lanes hold those values.
__device__ inline float tile_scale(const Vector& values) {
  constexpr u32 EXPONENT_BITS = 0x7f800000u;
  const float largest = warp_reduce<TILE_RUNS>(values.abs_max(), Max{});
  return __uint_as_float(__float_as_uint(fminf(fmaxf(largest, 1e-30f), 1e37f)) & EXPONENT_BITS);
}

struct Inputs {
  const bf16* values;
  int stride;
  int tokens;
  const float* squares;  // null if the values need no scaling
  float eps;
  const u8* bytes;  // the same values, for segments that are multiplied as integers
};

// The weights of a stage.
template <class Part>
struct Strips {
  using Format = typename Part::Format;
  static constexpr int TILES = Part::STAGE_TILES;
  static constexpr int COLUMNS = TILES * TILE_COLUMNS;
  static constexpr int WARP_STRIPS = Part::BLOCK_STRIPS / ROW_WARPS;
  static constexpr bool ALWAYS_WHOLE = Weights::COLUMNS % COLUMNS == 0;
  static_assert(TILES % COLUMN_WARPS == 0 && Part::BLOCK_STRIPS % ROW_WARPS == 0);

  using Sums = float[WARP_STRIPS][TOKEN_TILES][4];

  u8 tiles[Part::BLOCK_STRIPS][TILES * Format::BYTES];

  // The first strip of this warp's team.
  __device__ static int team_strip() {
    return ROW_WARPS == 1 ? 0 : threadIdx.x / (COLUMN_WARPS * WARP) * WARP_STRIPS;
  }

  __device__ const u8* own_tile(int strip, int tile) const {
    return tiles[team_strip() + strip] + tile * Format::BYTES;
  }
};

// gemm/mma_int8.cuh has the stage and the feed for integers.
template <class Part, bool INTEGERS = (Part::CODE_BITS > 0)>
struct __align__(LINE_BYTES) Stage : Strips<Part> {
  using Base = Strips<Part>;
  using Format = typename Part::Format;
  static constexpr int WARP_STRIPS = Base::WARP_STRIPS;
  static constexpr float SUMS_GAIN = GAIN;
  static_assert(OPERANDS_ARE_BF16 || Base::TILES <= PADDING_FLOATS);

  // The padding of a token's row puts its neighbour in other banks. With fp16 operands it holds a scale for each tile.
  struct Row {
    operand values[Base::COLUMNS];
    float scales[PADDING_FLOATS];
  };

  Row inputs[TOKENS];

  __device__ void multiply_tile(int tile, typename Base::Sums& sums) const {
    const u32 lane = lane_index();
    Tile decoded[WARP_STRIPS];
#pragma unroll
    for (int strip = 0; strip < WARP_STRIPS; ++strip) {
      decoded[strip] = Format::decode(this->own_tile(strip, tile), lane);
    }
#pragma unroll
    for (int t = 0; t < TOKEN_TILES; ++t) {
      const Row& row = inputs[(t * MMA_TOKENS + lane / ROW_LANES) % TOKENS];
      const operand* run = row.values + tile * TILE_COLUMNS + lane % ROW_LANES * VECTOR;
      const uint4 runs[HALVES] = {load_as<uint4>(run), load_as<uint4>(run + HALF_COLUMNS)};
#pragma unroll
      for (int strip = 0; strip < WARP_STRIPS; ++strip) {
#pragma unroll
        for (int group = 0; group < Format::GROUPS; ++group) {
          float unscaled[4] = {};
#pragma unroll
          for (int half = group; half < HALVES; half += Format::GROUPS) {
            decoded[strip].multiply(unscaled, half, runs[half]);
          }
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            if constexpr (!OPERANDS_ARE_BF16) {
              unscaled[i] *= inputs[(t * MMA_TOKENS + lane % ROW_LANES * 2 + i % 2) % TOKENS].scales[tile];
            }
            sums[strip][t][i] = fmaf(unscaled[i], decoded[strip].scales[group][i / 2], sums[strip][t][i]);
          }
        }
      }
    }
  }
};

// Asks for the tiles of one stage after another. Each team copies its own strips, a warp whole cache lines at a time.
template <class Part>
struct TileFeed {
  using Slot = Stage<Part>;
  static constexpr int STAGE_BYTES = Slot::TILES * Part::Format::BYTES;
  static constexpr int STRIP_BYTES = Weights::STRIP_TILES * Part::Format::BYTES;
  static constexpr int TEAM_THREADS = COLUMN_WARPS * WARP;

  const int in_stage = threadIdx.x % TEAM_THREADS * VECTOR_BYTES;
  const int strips;  // from the team's first to the block's last
  int in_strip;
  const u8* source;

  __device__ TileFeed(const MatrixSlice& share, int stage)
      : strips(share.strips - Slot::team_strip()),
        in_strip(stage * STAGE_BYTES + in_stage),
        source(share.bytes + (Slot::team_strip() * STRIP_BYTES + in_strip)) {}

  __device__ void request(Slot& slot) {
    u8* target = slot.tiles[Slot::team_strip()] + in_stage;
#pragma unroll
    for (int strip = 0; strip < Slot::WARP_STRIPS; ++strip) {
#pragma unroll
      for (int offset = 0; offset < STAGE_BYTES; offset += TEAM_THREADS * VECTOR_BYTES) {
        const bool inside = Slot::ALWAYS_WHOLE || in_strip + offset < STRIP_BYTES;
        if (in_stage + offset < STAGE_BYTES && inside && (Part::STRIPS % Part::BLOCK_STRIPS == 0 || strip < strips)) {
          cp_async(target + strip * STAGE_BYTES + offset, source + strip * STRIP_BYTES + offset);
        }
      }
    }
    in_strip += STAGE_BYTES;
    source = opaque(source + STAGE_BYTES);
  }
};

// The same for the activations. LANES threads copy a token's row.
template <class Part, bool INTEGERS = (Part::CODE_BITS > 0)>
struct InputFeed {
  using Slot = Stage<Part>;
  static constexpr int ROW_RUNS = Slot::COLUMNS / VECTOR;
  static constexpr int LANES = [] {
    int lanes = TILE_RUNS;
    while (2 * lanes * TOKENS <= THREADS && ROW_RUNS % (2 * lanes) == 0 && THREADS % (2 * lanes) == 0) {
      lanes *= 2;
    }
    return lanes;
  }();
  static constexpr int ROUND_TOKENS = THREADS / LANES;

  const int token = threadIdx.x / LANES;
  const int in_stage = threadIdx.x % LANES * VECTOR;
  const int tokens;
  const int stride;
  int column;
  const bf16* source;

  __device__ InputFeed(const Inputs& inputs, int first_token, int tokens, int stage)
      : tokens(tokens),
        stride(inputs.stride),
        column(stage * Slot::COLUMNS + in_stage),
        source(inputs.values + u64(first_token) * stride + (token * stride + column)) {}

  __device__ void request(Slot& slot) {
#pragma unroll
    for (int first = 0; first < TOKENS; first += ROUND_TOKENS) {
#pragma unroll
      for (int offset = 0; offset < Slot::COLUMNS; offset += LANES * VECTOR) {
        const bool wanted = first + token < tokens;
        const bool inside = Slot::ALWAYS_WHOLE || column + offset < Weights::COLUMNS;
        const bf16* run = source + first * stride + offset;
        if constexpr (OPERANDS_ARE_BF16) {
          if (wanted) {
            cp_async_zfill(slot.inputs[first + token].values + in_stage + offset, run, inside);
          }
        } else {
          const Vector values = wanted && inside ? Vector::load(run) : Vector{};
          const float scale = tile_scale(values);
          if (wanted) {
            auto& row = slot.inputs[first + token];
            store_as(row.values + in_stage + offset, (values * fast_reciprocal(scale)).operands());
            row.scales[(in_stage + offset) / TILE_COLUMNS] = scale;
          }
        }
      }
    }
    column += Slot::COLUMNS;
    source = opaque(source + Slot::COLUMNS);
  }
};
