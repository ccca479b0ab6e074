// Each block writes its place in the order of arrival, times `step`. The odd threads leave before the barrier.

extern "C" __global__ void __launch_bounds__(THREADS) count_blocks(int* counter, int* places, int step) {
  pdl_wait();
  if (threadIdx.x % 2 == 1) {
    return;
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    places[(blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x] = atomicAdd(counter, step);
  }
}
