// The multistage cp.async pipeline of gemm/mma.cu, in shared memory.
//
// A stage holds STAGE_TILES tiles of each of the block's strips, and the activations of those columns. The warps form a
// WARPS_N x WARPS_K grid: WARPS_N divides the strips, and along K warp w multiplies tiles w, w + WARPS_K, and so on. So
// a token's summation order depends only on WARPS_K and SPLIT_K, and not on TILE_M or the size of a stage.
#pragma once

constexpr int LINE_BYTES = 128;
constexpr int WARPS = THREADS / WARP;
constexpr int WARPS_K = WARPS / WARPS_N;
constexpr int MMA_TOKENS = 8;
constexpr int TOKEN_TILES = ceil_div(TILE_M, MMA_TOKENS);
constexpr int TILE_RUNS = TILE_COLUMNS / VECTOR;
constexpr int PADDING_FLOATS = 16;

__device__ inline int warp_k() {
  return threadIdx.x / WARP % WARPS_K;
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
  const float* squares;  // for the fused RMS norm; null if the values are already normalised
  float eps;
  const u8* bytes;  // the same values as INT8, for segments with CODE_BITS
  const int* rows;  // for a GatheringLoader, the row of each of the block's tokens
};

template <class Seg>
struct WeightStage {
  using Range = TileRange<typename Seg::Format>;
  static constexpr int TILES = Seg::STAGE_TILES;
  static constexpr int COLUMNS = TILES * TILE_COLUMNS;
  static constexpr int WARP_STRIPS = Seg::BLOCK_STRIPS / WARPS_N;
  static constexpr bool EVEN_K = Weights::COLUMNS % COLUMNS == 0;
  static_assert(TILES % WARPS_K == 0 && Seg::BLOCK_STRIPS % WARPS_N == 0);
  static_assert(TILES % Range::UNIT == 0 || Range::UNIT % TILES == 0);

  using Sums = float[WARP_STRIPS][TOKEN_TILES][4];

  u8 tiles[Seg::BLOCK_STRIPS][Range::bytes(TILES)];

  __device__ static int warp_first_strip() {
    return WARPS_N == 1 ? 0 : threadIdx.x / (WARPS_K * WARP) * WARP_STRIPS;
  }

  __device__ const u8* own_tiles(int strip) const {
    return tiles[warp_first_strip() + strip];
  }
};

// gemm/mma_int8.cuh specialises Stage and InputLoader for INT8 activations.
template <class Seg, bool INT8 = (Seg::CODE_BITS > 0)>
struct __align__(LINE_BYTES) Stage : WeightStage<Seg> {
  using Base = WeightStage<Seg>;
  using Format = typename Seg::Format;
  static constexpr int WARP_STRIPS = Base::WARP_STRIPS;
  static constexpr float SUMS_GAIN = GAIN;
  static_assert(OPERANDS_ARE_BF16 || Base::TILES <= PADDING_FLOATS);

  // Padding each token's row avoids bank conflicts. With fp16 operands the padding holds a scale for each tile.
  struct Row {
    operand values[Base::COLUMNS];
    float scales[PADDING_FLOATS];
  };

  Row inputs[TILE_M];

  __device__ void multiply_tile(int tile, typename Base::Sums& sums) const {
    const u32 lane = lane_index();
    const u32 input_lane = TileMma::input_lane();
    Tile decoded[WARP_STRIPS];
#pragma unroll
    for (int strip = 0; strip < WARP_STRIPS; ++strip) {
      decoded[strip] = Base::Range::decode(this->own_tiles(strip), tile, lane);
#pragma unroll
      for (u32& pair : decoded[strip].pairs) {
        pair = TileMma::arrange(pair);
      }
    }
#pragma unroll
    for (int t = 0; t < TOKEN_TILES; ++t) {
      const Row& row = inputs[(t * MMA_TOKENS + input_lane / ROW_LANES) % TILE_M];
      const operand* run = row.values + tile * TILE_COLUMNS + input_lane % ROW_LANES * VECTOR;
      const uint4 runs[HALVES] = {load_as<uint4>(run), load_as<uint4>(run + HALF_COLUMNS)};
#pragma unroll
      for (int strip = 0; strip < WARP_STRIPS; ++strip) {
#pragma unroll
        for (int group = 0; group < Format::GROUPS; ++group) {
          TileMma product;
#pragma unroll
          for (int half = group; half < HALVES; half += Format::GROUPS) {
            product.add(decoded[strip].pairs + pair_index(half, 0, 0), runs[half]);
          }
          float unscaled[4];
          product.total(unscaled);
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            if constexpr (!OPERANDS_ARE_BF16) {
              unscaled[i] *= inputs[(t * MMA_TOKENS + lane % ROW_LANES * 2 + i % 2) % TILE_M].scales[tile];
            }
            sums[strip][t][i] = fmaf(unscaled[i], decoded[strip].scales[group][i / 2], sums[strip][t][i]);
          }
        }
      }
    }
  }
};

// Loads the weights of successive stages. Warps copy the strips that they multiply, in whole cache lines.
template <class Seg>
struct WeightLoader {
  using SmemStage = Stage<Seg>;
  using Range = typename SmemStage::Range;
  static constexpr int TILES = SmemStage::TILES;
  static constexpr int STAGE_BYTES = Range::bytes(TILES);
  static constexpr int STRIP_BYTES = Range::bytes(Weights::STRIP_TILES);
  static constexpr int COPY_THREADS = WARPS_K * WARP;
  static constexpr bool IN_ONE_PIECE = TILES % Range::UNIT == 0;

  const int in_stage = threadIdx.x % COPY_THREADS * VECTOR_BYTES;
  const int strips;  // from the warp's first strip to the block's last
  u32 tile;
  const u8* source;

  __device__ WeightLoader(const MatrixSlice& slice, int k_step)
      : strips(slice.strips - SmemStage::warp_first_strip()),
        tile(k_step * TILES),
        source(slice.bytes + (SmemStage::warp_first_strip() * STRIP_BYTES + start(tile) + in_stage)) {}

  // Where a stage would start in its strip, if its header were right before its tiles.
  __device__ static int start(u32 tile) {
    return IN_ONE_PIECE ? tile / TILES * STAGE_BYTES : Range::tile_at(tile) - Seg::Format::HEADER_BYTES;
  }

  __device__ void load_stage(SmemStage& stage) {
    u8* target = stage.tiles[SmemStage::warp_first_strip()] + in_stage;
    const bool takes_header = !IN_ONE_PIECE && in_stage < Seg::Format::HEADER_BYTES;
    const u8* first = takes_header ? source - tile % HEADER_TILES * Seg::Format::BYTES : source;
#pragma unroll
    for (int strip = 0; strip < SmemStage::WARP_STRIPS; ++strip) {
#pragma unroll
      for (int offset = 0; offset < STAGE_BYTES; offset += COPY_THREADS * VECTOR_BYTES) {
        const bool inside = SmemStage::EVEN_K || start(tile) + in_stage + offset < STRIP_BYTES;
        if (in_stage + offset < STAGE_BYTES && inside && (Seg::STRIPS % Seg::BLOCK_STRIPS == 0 || strip < strips)) {
          cp_async(target + strip * STAGE_BYTES + offset, (offset ? source : first) + strip * STRIP_BYTES + offset);
        }
      }
    }
    source = opaque(source + (IN_ONE_PIECE ? STAGE_BYTES : start(tile + TILES) - start(tile)));
    tile += TILES;
  }
};

// Loads the activations of successive stages. LANES threads copy a token's row.
template <class Seg, bool INT8 = (Seg::CODE_BITS > 0)>
struct InputLoader {
  using SmemStage = Stage<Seg>;
  static constexpr int ROW_RUNS = SmemStage::COLUMNS / VECTOR;
  static constexpr int LANES = [] {
    int lanes = TILE_RUNS;
    while (2 * lanes * TILE_M <= THREADS && ROW_RUNS % (2 * lanes) == 0 && THREADS % (2 * lanes) == 0) {
      lanes *= 2;
    }
    return lanes;
  }();
  static constexpr int ITER_TOKENS = THREADS / LANES;
  static constexpr int TOKEN_RUNS = ROW_RUNS / LANES;
  static constexpr int RUNS = ceil_div(TILE_M, ITER_TOKENS) * TOKEN_RUNS;  // of a thread
  static constexpr int BATCH = 8;

  const int token = threadIdx.x / LANES;
  const int in_stage = threadIdx.x % LANES * VECTOR;
  const int tokens;
  const int stride;
  int column;
  const bf16* source;

  __device__ InputLoader(const Inputs& inputs, int first_token, int tokens, int k_step)
      : tokens(tokens),
        stride(inputs.stride),
        column(k_step * SmemStage::COLUMNS + in_stage),
        source(inputs.values + u64(first_token) * stride + (token * stride + column)) {}

  __device__ void load_stage(SmemStage& stage) {
    load_rows(stage, [&](int first) { return source + first * stride; });
  }

  // One of the RUNS that this thread loads in a stage.
  struct Run {
    int first;   // its token is `first + token`
    int offset;  // from the thread's first column

    __device__ Run(int index) : first(index / TOKEN_RUNS * ITER_TOKENS), offset(index % TOKEN_RUNS * LANES * VECTOR) {}
  };

  // Scales a run and stores it as fp16. The whole warp takes part.
  __device__ void convert(SmemStage& stage, Run run, uint4 loaded) const {
    const Vector values = Vector::unpack(loaded);
    const float scale = tile_scale(values);
    if (run.first + token < tokens) {
      auto& row = stage.inputs[run.first + token];
      store_as(row.values + in_stage + run.offset, (values * fast_reciprocal(scale)).operands());
      row.scales[(in_stage + run.offset) / TILE_COLUMNS] = scale;
    }
  }

  // row_of(first) is this thread's source for token `first + token`.
  // Without cp.async, a batch of runs is requested before the first is converted, so that their waits overlap.
  template <class RowOf>
  __device__ void load_rows(SmemStage& stage, RowOf row_of) {
#pragma unroll
    for (int batch = 0; batch < RUNS; batch += BATCH) {
      uint4 loaded[BATCH];
#pragma unroll
      for (int i = 0; i < min(BATCH, RUNS - batch); ++i) {
        const Run run(batch + i);
        const bool wanted = run.first + token < tokens;
        const bool inside = SmemStage::EVEN_K || column + run.offset < Weights::COLUMNS;
        const bf16* from = row_of(run.first) + run.offset;
        if constexpr (!OPERANDS_ARE_BF16) {
          loaded[i] = load_global_or_zero(from, wanted && inside);
        } else if (wanted) {
          cp_async_zfill(stage.inputs[run.first + token].values + in_stage + run.offset, from, inside);
        }
      }
      if constexpr (!OPERANDS_ARE_BF16) {
#pragma unroll
        for (int i = 0; i < min(BATCH, RUNS - batch); ++i) {
          convert(stage, Run(batch + i), loaded[i]);
        }
      }
    }
    column += SmemStage::COLUMNS;
    source = opaque(source + SmemStage::COLUMNS);
  }
};

// An InputLoader for tokens whose rows lie anywhere in the input.
template <class Seg>
struct GatheringLoader : InputLoader<Seg> {
  using Base = InputLoader<Seg>;

  u32 offsets[ceil_div(TILE_M, Base::ITER_TOKENS)];

  __device__ GatheringLoader(const Inputs& inputs, int, int tokens, int k_step) : Base(inputs, 0, tokens, k_step) {
    this->source = inputs.values + this->column;
#pragma unroll
    for (int first = 0; first < TILE_M; first += Base::ITER_TOKENS) {
      offsets[first / Base::ITER_TOKENS] = inputs.rows[min(first + this->token, tokens - 1)] * inputs.stride;
    }
  }

  __device__ void load_stage(Stage<Seg>& stage) {
    this->load_rows(stage, [&](int first) { return this->source + offsets[first / Base::ITER_TOKENS]; });
  }
};
