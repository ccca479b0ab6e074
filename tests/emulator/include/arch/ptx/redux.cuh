// The host twin of kernels/arch/ptx/redux.cuh.
#pragma once

#include "arch/redux_fallback.cuh"
