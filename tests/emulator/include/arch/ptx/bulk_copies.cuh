// The host twin of kernels/arch/ptx/bulk_copies.cuh, which says what each function does. A copy lands at once.
#pragma once

#include "builtins.h"

struct Arrivals {
  u8 threads;
  u8 missing;
  u16 rounds;
  int bytes;

  void start(int count) {
    *this = {u8(count), u8(count), 0, 0};
  }

  void arrive(int expected) {
    --missing;
    bytes += expected;
  }

  void copy(void* shared, const void* global, int size, emulator::Site site = emulator::here()) {
    emulator::copy_bulk(shared, global, size, site);
    bytes -= size;
    end_round_if_due();
  }

  EMULATOR_INLINE void arrive_as_warp(emulator::Site site = emulator::here()) {
    __syncwarp(ALL_LANES, site);
    if (threadIdx.x % WARP == 0) {
      --missing;
      end_round_if_due();
    }
  }

  void arrive_after_copies() {
    emulator::commit_copies();
    emulator::wait_copies(0);
    --missing;
    end_round_if_due();
  }

  void end_round_if_due() {
    if (missing == 0 && bytes == 0) {
      missing = threads;
      ++rounds;
    }
  }

  EMULATOR_INLINE void wait(int round, emulator::Site site = emulator::here()) {
    __syncwarp(ALL_LANES, site);
    for (int tries = 0; rounds % 2 == round % 2; ++tries) {
      emulator::give_way(tries, site);
    }
  }
};
