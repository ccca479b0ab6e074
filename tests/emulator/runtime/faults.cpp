#include "faults.h"

#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>

namespace emulator {
namespace {

constexpr int MESSAGE_BYTES = 1024;
constexpr int HANDLER_STACK_BYTES = 128 << 10;
constexpr int SIGNALS[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL};

char message[MESSAGE_BYTES];
sigjmp_buf escape;
struct sigaction host_actions[NSIG];

// A fibre that has overflowed its stack leaves no room there for the handler.
alignas(64) char handler_stack[HANDLER_STACK_BYTES];

void on_signal(int number, siginfo_t* info, void*) {
  // Only the launching thread has this stack. Another thread's fault repeats, and goes to the host's handler.
  const char* frame = static_cast<char*>(__builtin_frame_address(0));
  if (frame < handler_stack || frame >= handler_stack + HANDLER_STACK_BYTES) {
    sigaction(number, &host_actions[number], nullptr);
    return;
  }
  if (number == SIGFPE) {
    fail("thread %u divided an integer by zero", thread_index.x);
  }
  if (number == SIGILL) {
    fail("thread %u reached a trap", thread_index.x);
  }
  fail("thread %u made an illegal access to address 0x%llx", thread_index.x, reinterpret_cast<u64>(info->si_addr));
}

bool completes(void (*work)()) {
  if (sigsetjmp(escape, 0) != 0) {
    return false;
  }
  work();
  return true;
}

}  // namespace

const char* run_guarded(void (*work)()) {
  stack_t stack = {};
  stack.ss_sp = handler_stack;
  stack.ss_size = HANDLER_STACK_BYTES;
  stack_t host_stack;
  sigaltstack(&stack, &host_stack);

  struct sigaction action = {};
  action.sa_sigaction = on_signal;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;  // the handler jumps out, so it must block nothing
  for (int number : SIGNALS) {
    sigaction(number, &action, &host_actions[number]);
  }

  const bool completed = completes(work);

  for (int number : SIGNALS) {
    sigaction(number, &host_actions[number], nullptr);
  }
  sigaltstack(&host_stack, nullptr);
  return completed ? nullptr : message;
}

void fail(const char* format, ...) {
  const Index& block = block_index;
  const int used = snprintf(message, MESSAGE_BYTES, "block (%u, %u, %u): ", block.x, block.y, block.z);
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message + used, MESSAGE_BYTES - used, format, arguments);
  va_end(arguments);
  siglongjmp(escape, 1);
}

void fail(Site site, const char* format, ...) {
  char cause[MESSAGE_BYTES];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(cause, MESSAGE_BYTES, format, arguments);
  va_end(arguments);
  fail("thread %u at %s:%d: %s", thread_index.x, site.file, site.line, cause);
}

// Kernels are built with some of the compiler's undefined-behaviour checks, but without its library. The checks
// call these, with a record that starts with the file and the line.
extern "C" {

void __ubsan_handle_type_mismatch_v1_abort(const Site* site, u64 address) {
  fail(*site, "misaligned access to address 0x%llx", address);
}

void __ubsan_handle_out_of_bounds_abort(const Site* site, u64 index) {
  fail(*site, "index %d is outside its array", static_cast<int>(index));
}

void __ubsan_handle_shift_out_of_bounds_abort(const Site* site, u64, u64 distance) {
  fail(*site, "a shift by %d bits is undefined", static_cast<int>(distance));
}
}

}  // namespace emulator
