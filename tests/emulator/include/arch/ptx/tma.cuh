// The host twin of kernels/arch/ptx/tma.cuh, which says what each function does. A copy lands at once.
#pragma once

#include "builtins.h"

struct Mbarrier {
  u8 threads;
  u8 missing;
  u16 phases;
  int bytes;

  void init(int count) {
    *this = {u8(count), u8(count), 0, 0};
  }

  void arrive_expect_tx(int expected) {
    --missing;
    bytes += expected;
  }

  void tma_load(void* shared, const void* global, int size, emulator::Site site = emulator::here()) {
    emulator::tma_load(shared, global, size, site);
    bytes -= size;
    end_phase_if_due();
  }

  EMULATOR_INLINE void arrive_as_warp(emulator::Site site = emulator::here()) {
    __syncwarp(ALL_LANES, site);
    if (threadIdx.x % WARP == 0) {
      --missing;
      end_phase_if_due();
    }
  }

  void arrive_after_cp_async() {
    emulator::cp_async_commit();
    emulator::cp_async_wait(0);
    --missing;
    end_phase_if_due();
  }

  void end_phase_if_due() {
    if (missing == 0 && bytes == 0) {
      missing = threads;
      ++phases;
    }
  }

  EMULATOR_INLINE void wait(int phase, emulator::Site site = emulator::here()) {
    __syncwarp(ALL_LANES, site);
    for (int tries = 0; phases % 2 == phase % 2; ++tries) {
      emulator::give_way(tries, site);
    }
  }
};
