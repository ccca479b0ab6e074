// Multiplies a few tokens by a matrix, decoding its tiles straight into tensor cores.
//
// Parameters: Weights, Epilogue, TOKENS (a block's most), ROW_WARPS, SPLITS, RESIDENT (blocks to fit a multiprocessor).
// Grid: (tokens / TOKENS, SPLITS, shares of the matrix).
//
// A block streams its strips through a ring of DEPTH stages in shared memory. A stage is STAGE_TILES tiles of each
// strip and the activations of those columns. The warps form ROW_WARPS teams that divide the strips; within a team,
// warp w takes tiles w, w + COLUMN_WARPS, and so on. So the order in which a token's products are summed depends on
// COLUMN_WARPS and SPLITS, and not on TOKENS.
//
// The time of a decode step is the time to read the weights, so the memory bus must not rest between kernels. The ring
// is filled before the wait for the previous kernel, and a block that has asked for its last stage goes on to fetch
// part of the next kernel's weights into L2.

constexpr int WARPS = THREADS / WARP;
constexpr int COLUMN_WARPS = WARPS / ROW_WARPS;
constexpr int TEAM_THREADS = COLUMN_WARPS * WARP;
constexpr int MMA_TOKENS = 8;
constexpr int TOKEN_TILES = ceil_div(TOKENS, MMA_TOKENS);
constexpr int LINE_BYTES = 128;
constexpr int TILE_RUNS = TILE_COLUMNS / VECTOR;
constexpr int PADDING_FLOATS = 16;
constexpr int STREAM_STRIPS = Weights::COLUMNS / TILE_ROWS;  // of the residual stream, when that is the input

struct Inputs {
  const bf16* values;
  int stride;
  int tokens;
  const float* squares;  // null if the values need no scaling
  float eps;
};

// Runs of cache lines at even distances.
struct Upcoming {
  const u8* bytes;
  int runs;
  int run_lines;
  int run_stride;
  int first_block;  // the blocks from this one on share the work

  __device__ void prefetch() const {
    const int block = (blockIdx.z * SPLITS + blockIdx.y) * gridDim.x + blockIdx.x - first_block;
    const int blocks = gridDim.z * SPLITS * gridDim.x - first_block;
    if (block < 0) {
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

// Where blocks that split the columns meet.
struct Meeting {
  float2* sums;   // [SPLITS][tokens][rows / SIDES]
  int* arrivals;  // one for each group of blocks; zero between kernels
};

// fp16 has too little range for activations, so a token's values in each tile are divided by a power of two near the
// largest of them. Eight neighbouring lanes hold those values.
__device__ inline float tile_scale(const Vector& values) {
  constexpr u32 EXPONENT_BITS = 0x7f800000u;
  const float largest = reduce_lanes<TILE_RUNS>(values.largest_magnitude(), Largest{});
  return __uint_as_float(__float_as_uint(fminf(fmaxf(largest, 1e-30f), 1e37f)) & EXPONENT_BITS);
}

template <class Part>
struct Block {
  using Format = typename Part::Format;
  static constexpr int WARP_STRIPS = Part::BLOCK_STRIPS / ROW_WARPS;
  static constexpr int STAGE_TILES = Part::STAGE_TILES;
  static constexpr int STAGE_COLUMNS = STAGE_TILES * TILE_COLUMNS;
  static constexpr int STAGES = ceil_div(Weights::STRIP_TILES, STAGE_TILES);
  static constexpr bool WHOLE_STAGES = Weights::COLUMNS % STAGE_COLUMNS == 0;
  static constexpr int DEPTH = Part::DEPTH;
  static constexpr int ITEMS = TOKENS * Part::BLOCK_STRIPS * SIDE_ROWS;  // of the epilogue

  // The padding of a token's row puts its neighbour in other banks. With fp16 operands it holds a scale for each tile.
  struct Row {
    operand values[STAGE_COLUMNS];
    float scales[PADDING_FLOATS];
  };
  static_assert(OPERANDS_ARE_BF16 || STAGE_TILES <= PADDING_FLOATS);

  struct __align__(LINE_BYTES) Stage {
    u8 tiles[Part::BLOCK_STRIPS][STAGE_TILES * Format::BYTES];
    Row inputs[TOKENS];
  };

  struct Shared {
    union {
      Stage ring[DEPTH];
      float2 sums[COLUMN_WARPS][TOKENS][Part::BLOCK_STRIPS * SIDE_ROWS + 1];
    };
    float scales[TOKENS];
  };
  static_assert(sizeof(Shared) <= SHARED_BYTES);
  static_assert(DEPTH >= 2 && STAGE_TILES % COLUMN_WARPS == 0 && Part::BLOCK_STRIPS % ROW_WARPS == 0);

  using Sums = float[WARP_STRIPS][TOKEN_TILES][4];

  const Share share;
  const Inputs inputs;
  Shared& shared = shared_memory<Shared>();
  const int first_token = blockIdx.x * TOKENS;
  const int tokens = TOKENS == 1 ? 1 : min(TOKENS, inputs.tokens - first_token);
  const int team_strip = ROW_WARPS == 1 ? 0 : warp_index() / COLUMN_WARPS * WARP_STRIPS;

  // Each team copies its own strips.
  __device__ void request_tiles(int stage, Stage& slot) const {
    constexpr int STAGE_BYTES = STAGE_TILES * Format::BYTES;
    constexpr int STRIP_BYTES = Weights::STRIP_TILES * Format::BYTES;
    const int size = WHOLE_STAGES ? STAGE_BYTES : min(STAGE_BYTES, STRIP_BYTES - stage * STAGE_BYTES);
    const int own = threadIdx.x % TEAM_THREADS * VECTOR_BYTES;
    const u8* source = share.bytes + (team_strip * STRIP_BYTES + stage * STAGE_BYTES + own);
#pragma unroll
    for (int strip = 0; strip < WARP_STRIPS; ++strip) {
#pragma unroll
      for (int offset = 0; offset < STAGE_BYTES; offset += TEAM_THREADS * VECTOR_BYTES) {
        if (own + offset < size && team_strip + strip < share.strips) {
          copy_async(slot.tiles[team_strip + strip] + own + offset, source + strip * STRIP_BYTES + offset);
        }
      }
    }
  }

  __device__ void request_inputs(int stage, Stage& slot) const {
    constexpr int ROW_RUNS = STAGE_COLUMNS / VECTOR;
#pragma unroll
    for (int round = 0; round < ceil_div(TOKENS * ROW_RUNS, THREADS); ++round) {
      const u32 run = round * THREADS + threadIdx.x;
      const int token = run / ROW_RUNS;
      const int column = stage * STAGE_COLUMNS + run % ROW_RUNS * VECTOR;
      const bf16* source = inputs.values + ((first_token + token) * inputs.stride + column);
      const bool inside = WHOLE_STAGES || column < Weights::COLUMNS;
      if constexpr (OPERANDS_ARE_BF16) {
        if (token < tokens) {
          copy_async_or_zero(slot.inputs[token].values + run % ROW_RUNS * VECTOR, source, inside);
        }
      } else {
        const Vector values = token < tokens && inside ? Vector::load(source) : Vector{};
        const float scale = tile_scale(values);
        if (token < tokens) {
          store_as(slot.inputs[token].values + run % ROW_RUNS * VECTOR, (values * fast_reciprocal(scale)).operands());
          slot.inputs[token].scales[run % ROW_RUNS / TILE_RUNS] = scale;
        }
      }
    }
  }

  // The factor that finishes each token's RMS norm.
  __device__ void find_scales() const {
#pragma unroll 2
    for (int token = warp_index(); token < tokens; token += WARPS) {
      float scale = 1.0f;
      if (Epilogue::READS_STREAM && inputs.squares) {
        float sum = 0.0f;
#pragma unroll
        for (int round = 0; round < ceil_div(STREAM_STRIPS, WARP); ++round) {
          const int strip = round * WARP + lane_index();
          sum += strip < STREAM_STRIPS ? inputs.squares[(first_token + token) * STREAM_STRIPS + strip] : 0.0f;
        }
        scale = rsqrtf(sum_lanes(sum) / Weights::COLUMNS + inputs.eps);
      }
      if (lane_index() == 0) {
        shared.scales[token] = scale;
      }
    }
  }

  __device__ void multiply_tile(const Stage& slot, int tile, Sums& sums) const {
    const int lane = lane_index();
    Tile tiles[WARP_STRIPS];
#pragma unroll
    for (int strip = 0; strip < WARP_STRIPS; ++strip) {
      tiles[strip] = Format::decode(slot.tiles[team_strip + strip] + tile * Format::BYTES, lane);
    }
#pragma unroll
    for (int t = 0; t < TOKEN_TILES; ++t) {
      const int token = (t * MMA_TOKENS + lane / ROW_LANES) % TOKENS;
      const operand* run = slot.inputs[token].values + tile * TILE_COLUMNS + lane % ROW_LANES * VECTOR;
      const uint4 runs[HALVES] = {load_as<uint4>(run), load_as<uint4>(run + HALF_COLUMNS)};
#pragma unroll
      for (int strip = 0; strip < WARP_STRIPS; ++strip) {
#pragma unroll
        for (int group = 0; group < Format::GROUPS; ++group) {
          float unscaled[4] = {};
#pragma unroll
          for (int half = group; half < HALVES; half += Format::GROUPS) {
            tiles[strip].multiply(unscaled, half, runs[half]);
          }
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            if constexpr (!OPERANDS_ARE_BF16) {
              unscaled[i] *= slot.inputs[(t * MMA_TOKENS + lane % ROW_LANES * 2 + i % 2) % TOKENS].scales[tile];
            }
            sums[strip][t][i] = fmaf(unscaled[i], tiles[strip].scales[group][i / 2], sums[strip][t][i]);
          }
        }
      }
    }
  }

  // Leaves each warp's sums in shared memory, in the ring's place.
  __device__ void publish(const Sums& sums) const {
    __syncthreads();
#pragma unroll
    for (int strip = 0; strip < WARP_STRIPS; ++strip) {
#pragma unroll
      for (int i = 0; i < TOKEN_TILES * 2; ++i) {
        const int token = i / 2 * MMA_TOKENS + lane_index() % ROW_LANES * 2 + i % 2;
        const int row = (team_strip + strip) * SIDE_ROWS + lane_index() / ROW_LANES;
        if (token < TOKENS) {
          const float(&fragment)[4] = sums[strip][i / 2];
          shared.sums[warp_index() % COLUMN_WARPS][token][row] = make_float2(fragment[i % 2], fragment[2 + i % 2]);
        }
      }
    }
    __syncthreads();
  }

  __device__ Place place_of(u32 item) const {
    const int token = item / (Part::BLOCK_STRIPS * SIDE_ROWS);
    const int strip = item / SIDE_ROWS % Part::BLOCK_STRIPS;
    const int g = item % SIDE_ROWS;
    return {first_token + token, share.first_strip + strip, g, token < tokens && strip < share.strips};
  }

  __device__ float2 block_sum(Place place) const {
    float2 sum = {};
#pragma unroll
    for (int warp = 0; warp < COLUMN_WARPS; ++warp) {
      const int row = (place.strip - share.first_strip) * SIDE_ROWS + place.g;
      const float2 part = shared.sums[warp][place.token - first_token][row];
      sum.x += part.x;
      sum.y += part.y;
    }
    return sum;
  }

  __device__ float2* split_sum(const Meeting& meeting, int split, Place place) const {
    return meeting.sums + (split * inputs.tokens + place.token) * (Weights::ROWS / SIDES) + place.strip * SIDE_ROWS + place.g;
  }

  // Leaves this block's sums for the last of its group to arrive, and says whether it is that one.
  __device__ bool arrive_last(const Meeting& meeting) const {
    for (int item = threadIdx.x; item < ITEMS; item += THREADS) {
      const Place place = place_of(item);
      if (place.valid) {
        *split_sum(meeting, blockIdx.y, place) = block_sum(place);
      }
    }
    __syncthreads();
    bool last = false;
    if (threadIdx.x == 0) {
      int* arrivals = meeting.arrivals + blockIdx.z * gridDim.x + blockIdx.x;
      __threadfence();
      last = atomicAdd(arrivals, 1) == SPLITS - 1;
      __threadfence();
      if (last) {
        *arrivals = 0;
      }
    }
    return __syncthreads_or(last);
  }

  __device__ float2 total(const Meeting& meeting, Place place) const {
    if constexpr (SPLITS == 1) {
      return block_sum(place);
    }
    float2 sum = {};
#pragma unroll
    for (int split = 0; split < SPLITS; ++split) {
      const float2 part = __ldcg(split_sum(meeting, split, place));
      sum.x += part.x;
      sum.y += part.y;
    }
    return sum;
  }

  __device__ void run(const Outputs& outputs, const Meeting& meeting, const Upcoming& upcoming) const {
    const int first = SPLITS == 1 ? 0 : blockIdx.y * STAGES / SPLITS;
    const int stages = SPLITS == 1 ? STAGES : (blockIdx.y + 1) * STAGES / SPLITS - first;
#pragma unroll 1
    for (int i = 0; i < min(DEPTH, stages); ++i) {
      request_tiles(first + i, shared.ring[i]);
    }
    release_next_kernel();
    wait_for_previous_kernel();
    // The first group of copies holds the whole ring. Empty ones follow, so that from then on stage i is group i.
#pragma unroll 1
    for (int i = 0; i < min(DEPTH, stages); ++i) {
      request_inputs(first + i, shared.ring[i]);
    }
#pragma unroll
    for (int i = 0; i < DEPTH - 1; ++i) {
      commit_copies();
    }
    const auto first_prepared = Epilogue::prepare(outputs, place_of(threadIdx.x));
    find_scales();

    Sums sums = {};
    const int last_request = max(stages - DEPTH, 0);
#pragma unroll 1
    for (int i = 0, slot = 0, spent = 0; i < stages; ++i) {
      wait_copies<DEPTH - 2>();
      __syncthreads();
      if (i > 0 && i <= last_request) {
        request_tiles(first + i + DEPTH - 1, shared.ring[spent]);
        request_inputs(first + i + DEPTH - 1, shared.ring[spent]);
      }
      commit_copies();
      if (i == min(last_request + 1, stages - 1)) {
        upcoming.prefetch();
      }
#pragma unroll
      for (int round = 0; round < STAGE_TILES / COLUMN_WARPS; ++round) {
        const int tile = round * COLUMN_WARPS + warp_index() % COLUMN_WARPS;
        if (WHOLE_STAGES || (first + i) * STAGE_TILES + tile < Weights::STRIP_TILES) {
          multiply_tile(shared.ring[slot], tile, sums);
        }
      }
      spent = slot;
      slot = slot + 1 == DEPTH ? 0 : slot + 1;
    }

    publish(sums);
    if (SPLITS > 1 && !arrive_last(meeting)) {
      return;
    }
#pragma unroll 4
    for (int round = 0; round < ceil_div(ITEMS, THREADS); ++round) {
      const Place place = place_of(round * THREADS + threadIdx.x);
      const auto prepared = round == 0 ? first_prepared : Epilogue::prepare(outputs, place);
      const float2 sum = place.valid ? total(meeting, place) : float2{};
      const float scale = place.valid ? shared.scales[place.token - first_token] : 0.0f;
      Epilogue::finish(outputs, place, prepared, {sum.x * scale, sum.y * scale});
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    project(const u8* weights, const bf16* input, int input_stride, int tokens, const float* input_squares, float eps,
            void* output, int output_stride, const float* factor, bf16* normed, float* squares, float2* split_sums,
            int* arrivals, const u8* upcoming, int runs, int run_lines, int run_stride, int first_prefetching_block) {
  Weights::with_share(weights, blockIdx.z, [&](auto segment, Share share) {
    const Block<decltype(segment)> block = {share, {input, input_stride, tokens, input_squares, eps}};
    block.run({output, output_stride, factor, normed, squares}, {split_sums, arrivals},
              {upcoming, runs, run_lines, run_stride, first_prefetching_block});
  });
}
