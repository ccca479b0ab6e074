// Shuffles and votes. Row r of `out` is what each thread got from exchange r.

extern "C" __global__ void __launch_bounds__(THREADS) warp_exchanges(u64* out, const u64* in) {
  constexpr int SEGMENT = 8;
  constexpr u32 LOW_LANES = 0xffffu;
  pdl_wait();
  const u64 wide = in[threadIdx.x];
  const u32 narrow = static_cast<u32>(wide);
  const bool low = threadIdx.x % WARP < WARP / 2;
  u64 results[12];
  results[0] = __shfl_sync(ALL_LANES, wide, 5);
  results[1] = __shfl_sync(ALL_LANES, narrow, 11, SEGMENT);
  results[2] = __shfl_xor_sync(ALL_LANES, wide, 9);
  results[3] = __shfl_up_sync(ALL_LANES, narrow, 3);
  results[4] = __shfl_down_sync(ALL_LANES, narrow, 3, SEGMENT);
  results[5] = __ballot_sync(ALL_LANES, narrow & 1);
  results[6] = __any_sync(ALL_LANES, threadIdx.x == 40) != 0;
  results[7] = __all_sync(ALL_LANES, threadIdx.x != 40) != 0;
  if (low) {
    results[8] = __shfl_xor_sync(LOW_LANES, narrow, 1);
  } else {
    results[8] = __shfl_xor_sync(~LOW_LANES, narrow, 2);
  }
  results[9] = __syncthreads_or(threadIdx.x == 40) != 0;
  results[10] = __syncthreads_or(false) != 0;
  results[11] = __shfl_xor_sync(ALL_LANES, static_cast<float>(threadIdx.x), 16);
  for (u64 result : results) {
    out[threadIdx.x] = result;
    out += THREADS;
  }
}
