#include "block.h"

#include "faults.h"
#include "shared.h"

namespace emulator {

Index thread_index;
Thread threads[MAX_THREADS];
Warp warps[MAX_THREADS / WARP];

namespace {

Fibre host;
int warp_count;
bool waited_for_previous_kernel;
bool voted_at_this_barrier;
bool voted_at_last_barrier;

void run_thread() {
  launch.entry(launch.arguments);
  suspend();
}

// The thread that runs next, or -1 if none is ready.
int first_ready_thread() {
  for (int step = 0; step < warp_count; ++step) {
    const int warp = launch.backwards ? warp_count - 1 - step : step;
    if (warps[warp].ready != 0) {
      return warp * WARP + first_of(warps[warp].ready);
    }
  }
  return -1;
}

[[noreturn]] void report_deadlock(int number) {
  const Warp& warp = warps[number];
  thread_index.x = number * WARP + __builtin_ctz(warp.at_warp_operation);
  const Thread& thread = threads[thread_index.x];
  const u32 returned = warp.lanes & ~warp.at_warp_operation & ~warp.at_barrier;
  fail(thread.site,
       "%s can never complete: lanes %08x wait at warp operations, %08x at __syncthreads, %08x have returned",
       thread.operation, warp.at_warp_operation, warp.at_barrier, returned);
}

bool wake_polling_threads() {
  bool any = false;
  for (int number = 0; number < warp_count; ++number) {
    any |= warps[number].polling != 0;
    warps[number].ready = warps[number].polling;
    warps[number].polling = 0;
  }
  return any;
}

// No thread is ready or polls, so all that have not returned must be at the barrier.
void open_barrier() {
  for (int number = 0; number < warp_count; ++number) {
    Warp& warp = warps[number];
    if (warp.at_warp_operation != 0) {
      report_deadlock(number);
    }
    warp.ready = warp.at_barrier;
    warp.at_barrier = 0;
  }
  voted_at_last_barrier = voted_at_this_barrier;
  voted_at_this_barrier = false;
}

}  // namespace

void leave_warp() {
  int next = first_ready_thread();
  if (next < 0) {
    if (!wake_polling_threads()) {
      open_barrier();
    }
    next = first_ready_thread();
  }
  if (next < 0) {
    switch_fibre(&threads[thread_index.x].fibre, &host);
  } else {
    switch_to(next);
  }
}

void run_block() {
  warp_count = (launch.threads + WARP - 1) / WARP;
  for (int number = 0; number < warp_count; ++number) {
    const u32 remaining = launch.threads - number * WARP;
    const u32 lanes = remaining >= WARP ? ~0u : (1u << remaining) - 1;
    warps[number] = {lanes, lanes, 0, 0, 0};
  }
  for (u32 thread = 0; thread < launch.threads; ++thread) {
    reset_fibre(threads[thread].fibre, thread, run_thread);
  }
  reset_shared_memory();
  waited_for_previous_kernel = false;
  voted_at_this_barrier = false;

  thread_index.x = first_ready_thread();
  switch_fibre(&host, &threads[thread_index.x].fibre);
  if (!waited_for_previous_kernel) {
    fail("it ended without calling pdl_wait");
  }
}

void sync_block(bool vote, Site site) {
  note_wait("__syncthreads", site);
  voted_at_this_barrier |= vote;
  current_warp().at_barrier |= 1u << current_lane();
  suspend();
}

void give_way(int tries, Site site) {
  constexpr int MOST_TRIES = 100;
  if (tries == MOST_TRIES) {
    fail(site, "what it polls for never happens");
  }
  current_warp().polling |= 1u << current_lane();
  suspend();
}

bool any_voted_in_block() {
  return voted_at_last_barrier;
}

void pdl_wait() {
  waited_for_previous_kernel = true;
}

}  // namespace emulator
