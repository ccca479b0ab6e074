// Hopper's copy engine, which moves a whole run of memory for one thread, and the barriers that wait for it.
#pragma once

// Lives in shared memory. A round ends once a set number of threads have arrived and all their bytes have landed.
struct Mbarrier {
  u64 state;

  // A barrier of the block must follow.
  __device__ void init(int threads) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.proxy.async.shared::cta;" ::"r"(shared_address(this)),
                 "r"(threads)
                 : "memory");
  }

  // The copies of this many bytes follow.
  __device__ void arrive_expect_tx(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  // One arrival for the whole warp, after all that it has read and written.
  __device__ void arrive_as_warp() {
    __syncwarp();
    if (threadIdx.x % WARP == 0) {
      asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }
  }

  // This thread's arrival, for when its `cp_async` so far have landed.
  __device__ void arrive_after_cp_async() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Addresses and size are multiples of 16.
  __device__ void tma_load(void* shared, const void* global, int bytes) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                     shared_address(shared)),
                 "l"(global), "r"(bytes), "r"(shared_address(this))
                 : "memory");
  }

  // For the end of a round, counted from 0, which is this one or the one before. The whole warp takes part.
  __device__ void wait(int round) {
    u32 ended;
    do {
      asm volatile("{.reg .pred ended; mbarrier.try_wait.parity.shared::cta.b64 ended, [%1], %2;"
                   "selp.u32 %0, 1, 0, ended;}"
                   : "=r"(ended)
                   : "r"(shared_address(this)), "r"(round & 1)
                   : "memory");
    } while (!ended);
  }
};
