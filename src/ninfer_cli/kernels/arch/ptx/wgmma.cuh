// Hopper's wgmma: an asynchronous MMA of 64 rows by a warpgroup of four warps. It needs sm_90a. Accumulators and
// register operands are laid out as for mma, 16 rows to a warp. `ss` reads A and B from shared memory; `rs` has A in
// registers.
#pragma once

#include "common/swizzled_tile.cuh"

// The asm placeholders (NAMES) and constraints (SUMS) for that many accumulator fragments.
#define NAMES_1 "%0, %1, %2, %3"
#define NAMES_2 NAMES_1 ", %4, %5, %6, %7"
#define NAMES_3 NAMES_2 ", %8, %9, %10, %11"
#define NAMES_4 NAMES_3 ", %12, %13, %14, %15"
#define NAMES_6 NAMES_4 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define NAMES_8 NAMES_6 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_9 NAMES_8 ", %32, %33, %34, %35"
#define NAMES_10 NAMES_9 ", %36, %37, %38, %39"
#define NAMES_12 NAMES_10 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_14 NAMES_12 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define NAMES_16 NAMES_14 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define FRAGMENT(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define SUMS_1 FRAGMENT(0)
#define SUMS_2 SUMS_1, FRAGMENT(1)
#define SUMS_3 SUMS_2, FRAGMENT(2)
#define SUMS_4 SUMS_3, FRAGMENT(3)
#define SUMS_6 SUMS_4, FRAGMENT(4), FRAGMENT(5)
#define SUMS_8 SUMS_6, FRAGMENT(6), FRAGMENT(7)
#define SUMS_9 SUMS_8, FRAGMENT(8)
#define SUMS_10 SUMS_9, FRAGMENT(9)
#define SUMS_12 SUMS_10, FRAGMENT(10), FRAGMENT(11)
#define SUMS_14 SUMS_12, FRAGMENT(12), FRAGMENT(13)
#define SUMS_16 SUMS_14, FRAGMENT(14), FRAGMENT(15)

// sums[m][n] (+)= sum over k < 16 of a[m][k] * b[n][k], for eight fragments of n.
__device__ inline void wgmma_ss(float (*sums)[4], SmemDescriptor a, SmemDescriptor b, bool adds) {
  asm volatile("{.reg .pred adds; setp.ne.b32 adds, %34, 0;"
               "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" NAMES_8 "}, %32, %33, adds, 1, 1, 0, 0;}"
               : SUMS_8
               : "l"(a.descriptor()), "l"(b.descriptor()), "r"(int(adds)));
}

// sums[m][n] += sum over k < 16 of a[m][k] * b[k][n].
__device__ inline void wgmma_rs_trans(float (*sums)[4], const u32 (&a)[4], SmemDescriptor b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" NAMES_8
               "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
               : SUMS_8
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor()));
}

// Like `wgmma_ss`, with A in registers, for the fragment counts listed below.
template <int FRAGMENTS>
__device__ inline void wgmma_rs(float (*sums)[4], const u32 (&a)[4], SmemDescriptor b, bool adds);

#define WGMMA_RS(COUNT, N, A_AND_B, ADDS)                                                                          \
  template <>                                                                                                      \
  __device__ inline void wgmma_rs<COUNT>(float(*sums)[4], const u32(&a)[4], SmemDescriptor b, bool adds) {         \
    asm volatile("{.reg .pred adds; setp.ne.b32 adds, " ADDS ", 0; wgmma.mma_async.sync.aligned.m64n" N "k16"      \
                 ".f32.bf16.bf16 {" NAMES_##COUNT "}, " A_AND_B ", adds, 1, 1, 0;}"                                \
                 : SUMS_##COUNT                                                                                    \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor()), "r"(int(adds)));               \
  }

WGMMA_RS(1, "8", "{%4, %5, %6, %7}, %8", "%9")
WGMMA_RS(2, "16", "{%8, %9, %10, %11}, %12", "%13")
WGMMA_RS(3, "24", "{%12, %13, %14, %15}, %16", "%17")
WGMMA_RS(4, "32", "{%16, %17, %18, %19}, %20", "%21")
WGMMA_RS(6, "48", "{%24, %25, %26, %27}, %28", "%29")
WGMMA_RS(8, "64", "{%32, %33, %34, %35}, %36", "%37")
WGMMA_RS(9, "72", "{%36, %37, %38, %39}, %40", "%41")
WGMMA_RS(10, "80", "{%40, %41, %42, %43}, %44", "%45")
WGMMA_RS(12, "96", "{%48, %49, %50, %51}, %52", "%53")
WGMMA_RS(14, "112", "{%56, %57, %58, %59}, %60", "%61")
WGMMA_RS(16, "128", "{%64, %65, %66, %67}, %68", "%69")

// Keeps the compiler from moving a use of these registers across this point.
template <int FRAGMENTS>
__device__ inline void fence_registers(float (&sums)[FRAGMENTS][4]) {
#pragma unroll
  for (int i = 0; i < FRAGMENTS * 4; ++i) {
    asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
  }
}

template <int FRAGMENTS>
__device__ inline void fence_registers(u32 (&operands)[FRAGMENTS][4]) {
#pragma unroll
  for (int i = 0; i < FRAGMENTS * 4; ++i) {
    asm volatile("" : "+r"(operands[i / 4][i % 4])::"memory");
  }
}

// wgmmas are issued between wgmma_fence and wgmma_commit. Their registers must not be touched until wgmma_wait.
__device__ inline void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ inline void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until at most PENDING of the latest committed groups are unfinished.
template <int PENDING>
__device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Makes the shared memory that this thread can see visible to later wgmmas.
__device__ inline void fence_proxy_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// These set a warpgroup's registers a thread, so that producers can hand theirs to consumers.
template <int REGISTERS>
__device__ inline void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
__device__ inline void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
