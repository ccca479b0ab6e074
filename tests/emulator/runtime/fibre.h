// Fibres: stacks that take turns on one host thread.
#pragma once

#if defined(__x86_64__) && !defined(EMULATOR_UCONTEXT)
#define EMULATOR_OWN_SWITCH
#else
#include <ucontext.h>
#endif

namespace emulator {

constexpr int MAX_THREADS = 1024;

struct Fibre {
#ifdef EMULATOR_OWN_SWITCH
  void* stack_pointer;
#else
  ucontext_t context;
#endif
};

// Makes `fibre` start afresh in `body`, which must never return, on stack `number` of MAX_THREADS.
void reset_fibre(Fibre& fibre, int number, void (*body)());

extern "C" __attribute__((visibility("hidden"))) void switch_fibre(Fibre* from, Fibre* to);

}  // namespace emulator
