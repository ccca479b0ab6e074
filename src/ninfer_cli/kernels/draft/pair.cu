// Writes MTP's input, [norm(the next token's embedding), norm(the final norm of the residual)], and zeroes the
// residual.
//
// Parameters: WIDTH.
// Grid: (tokens, the two halves).

#include "common/row_norm.cuh"

struct Shared {
  WarpSums sums[2];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

extern "C" __global__ void __launch_bounds__(THREADS)
    draft_pair(const float* embedded, const float* token_factor, float token_eps, float* residual,
               const float* final_factor, float final_eps, const float* hidden_factor, float hidden_eps, bf16* output) {
  pdl_launch_dependents();
  pdl_wait();
  Shared& shared = shared_memory<Shared>();
  const u64 first = u64(blockIdx.x) * WIDTH;
  BlockRow row;
  if (blockIdx.y == 0) {
    row.load(embedded + first);
    row.normalise(token_factor, token_eps, shared.sums[0]);
  } else {
    row.load(residual + first);
    row.each([&](Vector&, int column) { Vector{}.store(residual + first + column); });
    row.normalise(final_factor, final_eps, shared.sums[0]);
    row.normalise(hidden_factor, hidden_eps, shared.sums[1]);
  }
  row.store(output + 2 * first + blockIdx.y * WIDTH);
}
