// Hopper's TMA bulk copies, each issued by one thread, and the mbarriers that wait for them.
#pragma once

// An mbarrier in shared memory. A phase ends once a set number of threads have arrived and all their bytes have landed.
struct Mbarrier {
  u64 state;

  // __syncthreads() must follow.
  __device__ void init(int threads) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.proxy.async.shared::cta;" ::"r"(shared_address(this)),
                 "r"(threads)
                 : "memory");
  }

  // Arrives, and announces `bytes` of `tma_load`.
  __device__ void arrive_expect_tx(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  // Arrives once for the whole warp, after all its reads and writes.
  __device__ void arrive_as_warp() {
    __syncwarp();
    if (threadIdx.x % WARP == 0) {
      asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }
  }

  // Arrives when this thread's `cp_async` copies so far have landed.
  __device__ void arrive_after_cp_async() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // The addresses and the size are multiples of 16.
  __device__ void tma_load(void* shared, const void* global, int bytes) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                     shared_address(shared)),
                 "l"(global), "r"(bytes), "r"(shared_address(this))
                 : "memory");
  }

  // Waits for the end of `phase`, counted from 0: the current one or the one before. The whole warp takes part.
  __device__ void wait(int phase) {
    u32 ended;
    do {
      asm volatile("{.reg .pred ended; mbarrier.try_wait.parity.shared::cta.b64 ended, [%1], %2;"
                   "selp.u32 %0, 1, 0, ended;}"
                   : "=r"(ended)
                   : "r"(shared_address(this)), "r"(phase & 1)
                   : "memory");
    } while (!ended);
  }
};
