// Adds a branch to the residual stream after any bias and norm of its own, scales the sum, and normalises it.
//
// Parameters: WIDTH, BIASED, NORMED, and TWO_PARTS: whether the branch is the sum of two, each after a norm of its own.
// Grid: (tokens).

#include "common/row_norm.cuh"

struct Shared {
  WarpSums sums[4];  // one for each norm, which spares the barriers between them
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// The factors are loaded before the PDL wait, as every norm would otherwise wait for its own.
struct RowNorm {
  BlockRow factors;
  float eps;

  __device__ RowNorm(bool used, const float* factor, float eps) : eps(eps) {
    if (used) {
      factors.load(factor);
    }
  }

  __device__ void apply(BlockRow& row, WarpSums& scratch) const {
    row.multiply(factors, rsqrtf(row.mean_square(scratch) + eps));
  }
};

__device__ inline void add(BlockRow& row, const BlockRow& other) {
  row.join(other, [](const Vector& value, const Vector& added) { return value + added; });
}

extern "C" __global__ void __launch_bounds__(THREADS, ROUNDS == 1 ? 2 : 1)
    residual_add_branch(const float* first, const float* first_factor, float first_eps, const float* second,
                        const float* second_factor, float second_eps, const float* bias, const float* branch_factor,
                        float branch_eps, float residual_scale, float* residual, const float* factor, float eps,
                        bf16* normed) {
  pdl_launch_dependents();
  Shared& shared = shared_memory<Shared>();
  const u64 start = u64(blockIdx.x) * WIDTH;
  const RowNorm part_norms[] = {{TWO_PARTS, first_factor, first_eps}, {TWO_PARTS, second_factor, second_eps}};
  const RowNorm branch_norm = {NORMED, branch_factor, branch_eps};
  const RowNorm next_norm = {true, factor, eps};
  BlockRow biases;
  if constexpr (BIASED) {
    biases.load(bias);
  }
  pdl_wait();

  BlockRow row;
  BlockRow before;
  row.load(first + start);
  before.load(residual + start);
  if constexpr (TWO_PARTS) {
    BlockRow other;
    other.load(second + start);
    part_norms[0].apply(row, shared.sums[0]);
    part_norms[1].apply(other, shared.sums[1]);
    add(row, other);
  }
  if constexpr (BIASED) {
    add(row, biases);
  }
  if constexpr (NORMED) {
    branch_norm.apply(row, shared.sums[2]);
  }
  row.join(before, [&](const Vector& value, const Vector& old) { return (old + value) * residual_scale; });
  row.store(residual + start);
  next_norm.apply(row, shared.sums[3]);
  row.store(normed + start);
}
