// Turns latent attention's queries into operands for the keys of attention/expand_latent.cu, with RoPE on the last
// ROTATED values of each head.
//
// Parameters: HEADS, HEAD_SIZE, ROTATED.
// Grid: (the tokens from `first_row` on). A thread takes eight values at a time.

#include "common/pass.cuh"
#include "common/rope.cuh"

constexpr int PLAIN = HEAD_SIZE - ROTATED;
constexpr int WIDTH = HEADS * HEAD_SIZE;
static_assert(sizeof(PairRotation[ROTATED / 2]) <= SHARED_BYTES);

extern "C" __global__ void __launch_bounds__(THREADS)
    attention_rotate_queries(int first_row, const bf16* queries, int stride, const Token* tokens,
                             const float* frequencies, const int* axes, float amplitude, operand* output) {
  pdl_launch_dependents();
  auto& rotations = shared_memory<PairRotation[ROTATED / 2]>();
  const u64 row = first_row + blockIdx.x;
  for (int pair = threadIdx.x; pair < ROTATED / 2; pair += THREADS) {
    rotations[pair] = PairRotation::by(tokens[row].positions[axes[pair]] * frequencies[pair], amplitude);
  }
  __syncthreads();
  pdl_wait();
  for (int column = threadIdx.x * VECTOR; column < WIDTH; column += THREADS * VECTOR) {
    const uint4 run = load_as<uint4>(queries + row * stride + column);
    uint4 operands = Vector::unpack(run).operands();
    if (column % HEAD_SIZE >= PLAIN) {
      const PairRotation* own = rotations + (column % HEAD_SIZE - PLAIN) / 2;
      operands = make_uint4(own[0].apply(run.x), own[1].apply(run.y), own[2].apply(run.z), own[3].apply(run.w));
    }
    store_as(output + row * WIDTH + column, operands);
  }
}
