// Each thread copies its vector through shared memory. Every third asks for zeros instead, from a null source.

extern "C" __global__ void __launch_bounds__(THREADS) copy_some(uint4* out, const uint4* in) {
  uint4(&shared)[THREADS] = shared_memory<uint4[THREADS]>();
  pdl_wait();
  const bool valid = threadIdx.x % 3 != 0;
  cp_async_zfill(&shared[threadIdx.x], valid ? in + threadIdx.x : nullptr, valid);
  cp_async_commit();
  cp_async_wait<0>();
  __syncthreads();
  out[threadIdx.x] = shared[THREADS - 1 - threadIdx.x];
}
