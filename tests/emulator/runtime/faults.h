// Turns a kernel's mistakes, crashes included, into a message.
#pragma once

#include "runtime.h"

namespace emulator {

constexpr int POISON = 0xff;  // a NaN in every floating-point format

// Runs `work`. The result is null, or says why it was abandoned.
const char* run_guarded(void (*work)());

// Abandons the work. The second form blames the running thread.
[[noreturn]] void fail(const char* format, ...) __attribute__((format(printf, 1, 2)));
[[noreturn]] void fail(Site site, const char* format, ...) __attribute__((format(printf, 2, 3)));

}  // namespace emulator
