// Samples a token by the rules of `Sampling` in ops/batch.py.
//
// Parameters: TOKENIZER_SIZE, STRIDE (of a row of scores).
// Grid: (samples).
//
// Nothing is sorted. Top-k and top-p each come down to a lowest rank, which a radix select finds, and the sample is an
// arg max with Gumbel noise. The k best tokens lie in the k best slices, so with a small k little else is read.
// Weights are summed as integers, so the result does not depend on the order of the additions.
// Without top-k that would read the whole row several times, so sample/nucleus.cuh takes over.

#include "sample/nucleus.cuh"

constexpr int WARPS = THREADS / WARP;
constexpr int DIGIT_BITS = 8;
constexpr int BUCKETS = 1 << DIGIT_BITS;
constexpr int LANE_BUCKETS = BUCKETS / WARP;
constexpr float FIXED_ONE = 2147483648.0f;  // a weight of 1 in fixed point

struct Shared {
  u64 slice_ranks[SLICES];
  u64 reductions[3][WARPS];
  Nucleus nucleus;
  int live_slices[SLICES];
  u32 weights[BUCKETS];
  u32 counts[BUCKETS];
  int live_count;
  // The result of one digit's round of the radix select:
  int digit;
  u32 remaining;
  bool settled;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// The first warp looks for the bucket, from the top, in which the weights reach `target`.
__device__ inline void find_bucket(u32 target, Shared& shared) {
  const int top = BUCKETS - 1 - lane_index() * LANE_BUCKETS;
  u32 own = 0;
  for (int i = 0; i < LANE_BUCKETS; ++i) {
    own += shared.weights[top - i];
  }
  u32 above = warp_inclusive_sum(own) - own;
  if (lane_index() == WARP - 1 && above + own < target) {  // the total is below the target
    shared.digit = 0;
    shared.settled = true;
  }
  for (int digit = top; digit > top - LANE_BUCKETS; --digit) {
    const u32 through = above + shared.weights[digit];
    if (above < target && target <= through) {
      shared.digit = digit;
      shared.remaining = target - above;
      shared.settled = through == target || shared.counts[digit] == 1;
    }
    above = through;
  }
}

// Returns the threshold rank: those at or above it are the fewest best ones that weigh `target` or more.
// for_each(visit) calls visit(rank, weight) for this thread's candidates.
template <class ForEach>
__device__ inline u64 radix_select(u32 target, Shared& shared, ForEach for_each) {
  u64 cut = 0;
  for (int shift = 64 - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
    for (int digit = threadIdx.x; digit < BUCKETS; digit += THREADS) {
      shared.weights[digit] = 0;
      shared.counts[digit] = 0;
    }
    __syncthreads();
    for_each([&](u64 rank, u32 weight) {
      if (weight > 0 && (rank ^ cut) >> shift < BUCKETS) {
        atomicAdd(&shared.weights[(rank >> shift) % BUCKETS], weight);
        atomicAdd(&shared.counts[(rank >> shift) % BUCKETS], 1u);
      }
    });
    __syncthreads();
    if (warp_index() == 0) {
      find_bucket(target, shared);
    }
    __syncthreads();
    cut |= u64(shared.digit) << shift;
    target = shared.remaining;
    if (shared.settled) {
      break;
    }
  }
  return cut;
}

__device__ inline int sample_filtered(const Sample& sample, const float* scores, u64 best, Shared& shared) {
  u64 lowest = 0;
  if (sample.top_k < SLICES) {
    lowest = radix_select(sample.top_k, shared, [&](auto visit) {
      for (int slice = threadIdx.x; slice < SLICES; slice += THREADS) {
        visit(shared.slice_ranks[slice], 1);
      }
    });
  }
  for (int slice = threadIdx.x; slice < SLICES; slice += THREADS) {
    if (shared.slice_ranks[slice] >= lowest) {
      shared.live_slices[atomicAdd(&shared.live_count, 1)] = slice;
    }
  }
  __syncthreads();

  auto for_candidates = [&](auto visit) {
    for (int i = warp_index(); i < shared.live_count; i += WARPS) {
      const int first = shared.live_slices[i] * SLICE + lane_index() * VECTOR;
      const Vector run = load_scores(scores, first);
#pragma unroll
      for (int j = 0; j < VECTOR; ++j) {
        const u64 rank = rank_of(run.at[j], first + j);
        if (first + j < TOKENIZER_SIZE && rank >= lowest) {
          visit(rank);
        }
      }
    }
  };
  auto log_weight = [&](u64 rank) { return (score_of(rank) - score_of(best)) / sample.temperature; };

  const u64 top_k_cut = radix_select(sample.top_k, shared, [&](auto visit) {
    for_candidates([&](u64 rank) { visit(rank, 1); });
  });
  lowest = Max{}(lowest, top_k_cut);
  if (sample.top_p < 1.0f) {
    u64 total = 0;
    for_candidates([&](u64 rank) { total += u32(expf(log_weight(rank)) * FIXED_ONE); });
    const float normaliser = FIXED_ONE * FIXED_ONE / block_reduce(total, shared.reductions[1], Sum{});
    const u64 cut = radix_select(max(u32(sample.top_p * FIXED_ONE), 1u), shared, [&](auto visit) {
      for_candidates([&](u64 rank) { visit(rank, u32(expf(log_weight(rank)) * normaliser)); });
    });
    lowest = Max{}(lowest, cut);
  }

  const Noise noise(sample.seed, sample.position);
  u64 winner = 0;
  for_candidates([&](u64 rank) {
    if (expf(log_weight(rank)) >= sample.min_p) {
      winner = Max{}(winner, rank_of(log_weight(rank) + noise.gumbel(id_of(rank)), id_of(rank)));
    }
  });
  return id_of(block_reduce(winner, shared.reductions[2], Max{}));
}

extern "C" __global__ void __launch_bounds__(THREADS)
    sample_token(const Sample* samples, const float* scores, const u64* slice_ranks, const SliceDraw* draws,
                 int* results) {
  pdl_launch_dependents();
  Shared& shared = shared_memory<Shared>();
  const Sample sample = samples[blockIdx.x];
  if (threadIdx.x == 0) {
    shared.live_count = 0;
  }
  pdl_wait();

  u64 best = 0;
  for (int slice = threadIdx.x; slice < SLICES; slice += THREADS) {
    shared.slice_ranks[slice] = slice_ranks[blockIdx.x * SLICES + slice];
    best = Max{}(best, shared.slice_ranks[slice]);
  }
  best = block_reduce(best, shared.reductions[0], Max{});

  int id = best == NOT_FINITE_RANK ? NOT_FINITE : id_of(best);
  if (id != NOT_FINITE && sample.temperature > 0.0f) {
    const float* row = scores + u64(blockIdx.x) * STRIDE;
    id = draws_by_slice(sample)
             ? shared.nucleus.sample(sample, row, draws + blockIdx.x * SLICES, shared.slice_ranks, best)
             : sample_filtered(sample, row, best, shared);
  }
  if (threadIdx.x == 0) {
    results[blockIdx.x] = id;
  }
}
