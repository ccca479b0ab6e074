// The scheduler of a block. A warp runs until none of its lanes can, and only then does the next one start.
#pragma once

#include "fibre.h"
#include "runtime.h"

namespace emulator {

// Laid out as `_Launch` in program.py.
struct Launch {
  void (*entry)(const u64* arguments);
  const u64* arguments;
  char* shared;
  u32 shared_bytes;
  u32 threads;
  Index grid;
  u32 backwards;  // whether blocks, warps and lanes run from the last to the first
};

struct Thread {
  Fibre fibre;
  const char* operation;  // the last one that it waited at, and where
  Site site;
};

// Each field is a set of lanes. A lane that is in none but `lanes` has returned.
struct Warp {
  u32 lanes;
  u32 ready;
  u32 at_warp_operation;
  u32 at_barrier;
  u32 polling;
};

#pragma GCC visibility push(hidden)

extern Launch launch;
extern Thread threads[MAX_THREADS];
extern Warp warps[MAX_THREADS / WARP];

void run_block();

// Goes on with another warp, or past the barrier, or back to run_block.
void leave_warp();

#pragma GCC visibility pop

inline int current_lane() {
  return thread_index.x % WARP;
}

inline Warp& current_warp() {
  return warps[thread_index.x / WARP];
}

inline void note_wait(const char* operation, Site site) {
  threads[thread_index.x].operation = operation;
  threads[thread_index.x].site = site;
}

inline int first_of(u32 lanes) {
  return launch.backwards ? WARP - 1 - __builtin_clz(lanes) : __builtin_ctz(lanes);
}

inline void switch_to(u32 thread) {
  Fibre* from = &threads[thread_index.x].fibre;
  thread_index.x = thread;
  switch_fibre(from, &threads[thread].fibre);
}

// Stops the running thread until another one makes it ready.
inline void suspend() {
  Warp& warp = current_warp();
  warp.ready &= ~(1u << current_lane());
  if (warp.ready == 0) {
    leave_warp();
  } else {
    switch_to(thread_index.x - current_lane() + first_of(warp.ready));
  }
}

}  // namespace emulator
