// The primitives that only sm_90a has.
#pragma once

#include "arch/ptx/tma.cuh"
#include "arch/ptx/wgmma.cuh"
