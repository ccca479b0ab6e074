// The tier's arithmetic on two words a thread.

constexpr u32 MINUS_ONES = OPERANDS_ARE_BF16 ? 0xbf80bf80u : 0xbc00bc00u;

struct Results {
  u32 as_bf16;
  u32 as_operands;
  u32 difference;
};

extern "C" __global__ void __launch_bounds__(THREADS) convert_pairs(Results* out, const uint2* in) {
  pdl_wait();
  const int index = blockIdx.x * THREADS + threadIdx.x;
  const uint2 words = in[index];
  const float low = __uint_as_float(words.x);
  const float high = __uint_as_float(words.y);
  out[index] = {pack_bf16x2(low, high), pack_operands(low, high), fma_x2(words.y, MINUS_ONES, words.x)};
}
