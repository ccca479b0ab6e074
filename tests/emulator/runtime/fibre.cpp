#include "fibre.h"

#include <sys/mman.h>

#include "faults.h"

namespace emulator {
namespace {

constexpr int STACK_BYTES = 256 << 10;
constexpr int GUARD_BYTES = 64 << 10;

// The stacks of a warp start at different offsets in their pages, or they would all share a few cache sets.
constexpr int STAGGER_BYTES = 5 * 64;

char* stack_bottom(int number) {
  static char* stacks[MAX_THREADS];
  if (stacks[number] == nullptr) {
    constexpr int BYTES = GUARD_BYTES + STACK_BYTES;
    void* mapping = mmap(nullptr, BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED || mprotect(mapping, GUARD_BYTES, PROT_NONE) != 0) {
      fail("the host has no memory for the stack of thread %d", number);
    }
    stacks[number] = static_cast<char*>(mapping) + GUARD_BYTES;
  }
  return stacks[number];
}

int stack_bytes(int number) {
  return STACK_BYTES - number % WARP * STAGGER_BYTES;
}

}  // namespace

#ifdef EMULATOR_OWN_SWITCH

// It leaves by a jump. `ret` would be predicted to go where the last lane called from, which is one operation
// further on than where the next lane resumes; a jump is predicted to go where the last lane resumed.
asm(R"(
  .pushsection .text
  .globl switch_fibre
  .hidden switch_fibre
  .type switch_fibre, @function
switch_fibre:
  push %rbp
  push %rbx
  push %r12
  push %r13
  push %r14
  push %r15
  mov %rsp, (%rdi)
  mov (%rsi), %rsp
  pop %r15
  pop %r14
  pop %r13
  pop %r12
  pop %rbx
  pop %rbp
  pop %rax
  jmp *%rax
  .popsection
)");

void reset_fibre(Fibre& fibre, int number, void (*body)()) {
  // What switch_fibre pops. The unused return address leaves the stack aligned as after a call.
  struct Frame {
    void* saved_registers[6];
    void (*resume)();
    void* return_address;
  };
  Frame* frame = reinterpret_cast<Frame*>(stack_bottom(number) + stack_bytes(number)) - 1;
  *frame = {{}, body, nullptr};
  fibre.stack_pointer = frame;
}

#else

void switch_fibre(Fibre* from, Fibre* to) {
  if (from != to) {
    swapcontext(&from->context, &to->context);
  }
}

void reset_fibre(Fibre& fibre, int number, void (*body)()) {
  getcontext(&fibre.context);
  fibre.context.uc_stack.ss_sp = stack_bottom(number);
  fibre.context.uc_stack.ss_size = stack_bytes(number);
  fibre.context.uc_link = nullptr;
  makecontext(&fibre.context, body, 0);
}

#endif

}  // namespace emulator
