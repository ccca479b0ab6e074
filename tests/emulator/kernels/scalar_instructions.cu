// Conversions and bit operations on two words a thread. Row r of `out` holds the results of operation r.

extern "C" __global__ void __launch_bounds__(THREADS) scalar_instructions(u32* out, const uint2* in, float scale) {
  pdl_wait();
  const int index = blockIdx.x * THREADS + threadIdx.x;
  const uint2 words = in[index];
  float sine;
  float cosine;
  sincospif(index * scale, &sine, &cosine);
  const u32 results[] = {
      __float_as_uint(half_to_float(index)),
      pack_bf16x2(__uint_as_float(words.x), __uint_as_float(words.y)),
      fma_x2(words.y, 0xbf80bf80u, words.x),
      and_or(words.x, 0x0f0f0f0fu, words.y),
      __byte_perm(words.x, words.y, 0x7250),
      __funnelshift_r(words.x, words.y, index),
      static_cast<u32>(__popc(words.x) | __clz(index) << 8 | __ffs(index) << 16),
      __float_as_uint(fast_exp2(-index * scale)),
      __float_as_uint(fast_reciprocal(index + 1)),
      __float_as_uint(sine),
      __float_as_uint(cosine),
  };
  for (u32 result : results) {
    out[index] = result;
    out += gridDim.x * THREADS;
  }
}
