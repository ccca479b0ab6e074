// What one block of gemm/mma.cu or gemm/grouped.cu does: some tokens times some strips. Needs their parameters.
//
// The time of a decode step is the time to read the weights, so the memory bus must not rest between kernels. The ring
// is filled before the wait for the previous kernel, and what follows it is fetched into L2 while the activations
// arrive. Where kernels do not overlap, a block that has asked for its last stage fetches part of the next kernel's
// weights instead.
#pragma once

#include "gemm/mma_int8.cuh"
#include "gemm/mma_pipeline.cuh"

constexpr int STREAM_STRIPS = Weights::COLUMNS / TILE_ROWS;  // of the residual stream, when that is the input
constexpr int LANE_SQUARES = ceil_div(Weights::COLUMNS, TILE_ROWS * WARP);
constexpr int WARP_TOKENS = ceil_div(TOKENS, WARPS);
using Squares = float[WARP_TOKENS][LANE_SQUARES];

// Runs of cache lines at even distances.
struct Lines {
  const u8* bytes;
  int runs;
  int run_lines;
  int run_stride;

  // `wave` blocks share the work: the first where kernels overlap, and otherwise the last.
  __device__ void prefetch(int wave) const {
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

// Where blocks that split the columns meet.
struct Meeting {
  float2* sums;   // [SPLIT_K][tokens][rows / SIDES]
  int* arrivals;  // one for each group of blocks; zero between kernels
};

template <class Part>
struct Block {
  using Slot = Stage<Part>;
  using Sums = typename Slot::Sums;
  static constexpr int STAGES = ceil_div(Weights::STRIP_TILES, Slot::TILES);
  static constexpr int DEPTH = Part::DEPTH;
  static constexpr int EARLY_STAGES = PDL ? DEPTH : 0;
  static constexpr int PAIRS = Part::BLOCK_STRIPS * SIDE_ROWS;  // of rows g and g + 8
  // The epilogue gives a thread one pair of one token in each round, and loads for a batch of rounds at once.
  static constexpr int ROUNDS = ceil_div(TOKENS * PAIRS, THREADS);
  static constexpr int BATCH = ceil_div(ROUNDS, ceil_div(ROUNDS, 6));
  using Prepared = typename Epilogue::Prepared[BATCH];

  struct Shared {
    union {
      Slot ring[DEPTH];
      float2 sums[COLUMN_WARPS][TOKENS][PAIRS + 1];
    };
    float scales[TOKENS];
  };
  static_assert(sizeof(Shared) <= SHARED_BYTES && DEPTH >= 2);

  const MatrixSlice share;
  const Inputs inputs;
  const Outputs outputs;
  const Meeting meeting;
  const int first_token = blockIdx.x * TOKENS;
  Shared& shared = shared_memory<Shared>();
  const int tokens = TOKENS == 1 ? 1 : min(TOKENS, inputs.tokens - first_token);

  // The squares of the warp's tokens are asked for ahead of the activations, and added up behind them.
  __device__ void load_squares(Squares& squares) const {
#pragma unroll
    for (int i = 0; i < WARP_TOKENS; ++i) {
      const int token = i * WARPS + warp_index();
      const float* row = inputs.squares + (first_token + token) * STREAM_STRIPS;
#pragma unroll
      for (int j = 0; j < LANE_SQUARES; ++j) {
        const int strip = j * WARP + lane_index();
        squares[i][j] = inputs.squares && token < tokens && strip < STREAM_STRIPS ? row[strip] : 0.0f;
      }
    }
  }

  // The factor that finishes each token's RMS norm.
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

  // Adds the products of this warp's tiles. `stage` is the slot's place in the strip.
  __device__ static void multiply(const Slot& slot, int stage, Sums& sums) {
#pragma unroll
    for (int round = 0; round < Slot::TILES / COLUMN_WARPS; ++round) {
      const int tile = round * COLUMN_WARPS + column_warp();
      if (Slot::ALWAYS_WHOLE || stage * Slot::TILES + tile < Weights::STRIP_TILES) {
        slot.multiply_tile(tile, sums);
      }
    }
  }

  // Leaves each warp's sums in shared memory, in the ring's place.
  __device__ void publish(const Sums& sums) const {
    __syncthreads();
#pragma unroll
    for (int strip = 0; strip < Slot::WARP_STRIPS; ++strip) {
#pragma unroll
      for (int i = 0; i < TOKEN_TILES * 2; ++i) {
        const int token = i / 2 * MMA_TOKENS + lane_index() % ROW_LANES * 2 + i % 2;
        const int pair = (Slot::team_strip() + strip) * SIDE_ROWS + lane_index() / ROW_LANES;
        if (token < TOKENS) {
          const float(&fragment)[4] = sums[strip][i / 2];
          shared.sums[column_warp()][token][pair] = make_float2(fragment[i % 2], fragment[2 + i % 2]);
        }
      }
    }
    __syncthreads();
  }

  __device__ Place place_of(int round) const {
    const u32 item = round * THREADS + threadIdx.x;
    const int token = item / PAIRS;
    const int strip = item % PAIRS / SIDE_ROWS;
    const int g = item % SIDE_ROWS;
    return {first_token + token, share.first_strip + strip, g, token < tokens && strip < share.strips};
  }

  __device__ void prepare(int first_round, Prepared& prepared) const {
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      prepared[i] = Epilogue::prepare(outputs, place_of(first_round + i));
    }
  }

  __device__ float2 block_sum(Place place) const {
    const int pair = (place.strip - share.first_strip) * SIDE_ROWS + place.g;
    float2 sum = {};
#pragma unroll
    for (int warp = 0; warp < COLUMN_WARPS; ++warp) {
      const float2 part = shared.sums[warp][place.token - first_token][pair];
      sum.x += part.x;
      sum.y += part.y;
    }
    return sum;
  }

  __device__ float2* split_sum(int split, Place place) const {
    const int row = split * inputs.tokens + place.token;
    return meeting.sums + (row * (Weights::ROWS / SIDES) + place.strip * SIDE_ROWS + place.g);
  }

  // Leaves this block's sums for the last of its group to arrive, and says whether it is that one.
  __device__ bool arrive_last() const {
#pragma unroll BATCH
    for (int round = 0; round < ROUNDS; ++round) {
      const Place place = place_of(round);
      if (place.valid) {
        *split_sum(blockIdx.y, place) = block_sum(place);
      }
    }
    __syncthreads();
    bool last = false;
    if (threadIdx.x == 0) {
      int* arrivals = meeting.arrivals + blockIdx.z * gridDim.x + blockIdx.x;
      __threadfence();
      last = atomicAdd(arrivals, 1) == SPLIT_K - 1;
      if (last) {
        __threadfence();
        *arrivals = 0;
      }
    }
    return __syncthreads_or(last);
  }

  __device__ float2 total(Place place) const {
    if constexpr (SPLIT_K == 1) {
      return place.valid ? block_sum(place) : float2{};
    }
    float2 sum = {};
#pragma unroll
    for (int split = 0; split < SPLIT_K; ++split) {
      const float2 part = place.valid ? __ldcg(split_sum(split, place)) : float2{};
      sum.x += part.x;
      sum.y += part.y;
    }
    return sum;
  }

  __device__ void finish(int first_round, const Prepared& prepared) const {
    float2 totals[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      totals[i] = total(place_of(first_round + i));
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const Place place = place_of(first_round + i);
      const float scale = Epilogue::READS_STREAM && place.valid ? shared.scales[place.token - first_token] : 1.0f;
      const float factor = scale * Slot::SUMS_GAIN;
      Epilogue::finish(outputs, place, prepared[i], {totals[i].x * factor, totals[i].y * factor});
    }
  }

  // `wave` blocks run at once.
  __device__ void run(const Lines& upcoming, int wave) const {
    const int first = SPLIT_K == 1 ? 0 : blockIdx.y * STAGES / SPLIT_K;
    const int stages = SPLIT_K == 1 ? STAGES : (blockIdx.y + 1) * STAGES / SPLIT_K - first;
    TileFeed<Part> tile_feed(share, first);
    InputFeed<Part> input_feed(inputs, first_token, tokens, first);
    // Stage i is group i of the copies, except that the tiles asked for before the wait are all in the first.
#pragma unroll 1
    for (int i = 0; i < min(EARLY_STAGES, stages); ++i) {
      tile_feed.request(shared.ring[i]);
    }
    pdl_launch_dependents();
    pdl_wait();
    Squares squares;
    if constexpr (Epilogue::READS_STREAM) {
      load_squares(squares);
    }
#pragma unroll 1
    for (int i = 0; i < DEPTH; ++i) {
      if (i < stages) {
        input_feed.request(shared.ring[i]);
      }
      if (i >= EARLY_STAGES && i < stages) {
        tile_feed.request(shared.ring[i]);
      }
      if (i < DEPTH - 1) {  // the loop below commits the last
        cp_async_commit();
      }
    }
    Prepared prepared;
    if constexpr (ROUNDS == 1) {  // more would take too many registers through the loop
      prepare(0, prepared);
    }
    if constexpr (PDL) {
      upcoming.prefetch(wave);
    }
    if constexpr (Epilogue::READS_STREAM) {
      find_scales(squares);
    }

    Sums sums = {};
    const int last_request = max(stages - DEPTH, 0);
#pragma unroll 1
    for (int i = 0, slot = 0; i < stages; ++i) {
      cp_async_wait<DEPTH - 2>();
      __syncthreads();
      if (i > 0 && i <= last_request) {
        Slot& spent = shared.ring[slot == 0 ? DEPTH - 1 : slot - 1];
        tile_feed.request(spent);
        input_feed.request(spent);
      }
      cp_async_commit();
      if (!PDL && i == min(last_request + 1, stages - 1)) {
        upcoming.prefetch(wave);
      }
      multiply(shared.ring[slot], first + i, sums);
      slot = slot + 1 == DEPTH ? 0 : slot + 1;
    }

    if constexpr (ROUNDS > 1) {
      prepare(0, prepared);
    }
    publish(sums);
    if (SPLIT_K > 1 && !arrive_last()) {
      return;
    }
#pragma unroll 1
    for (int round = 0; round < ROUNDS; round += BATCH) {
      if (round > 0) {
        prepare(round, prepared);
      }
      finish(round, prepared);
    }
  }
};
