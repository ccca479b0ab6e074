// The host twin of kernels/arch/ptx/reductions.cuh.
#pragma once

#include "arch/plain_reductions.cuh"
