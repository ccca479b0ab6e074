// The host twin of kernels/arch/ptx/halves.cuh, which says what each function does.
#pragma once

#include "builtins.h"

using emulator::pack_fp16x2;
