// The primitives that only sm_90a has.
#pragma once

#include "arch/ptx/bulk_copies.cuh"
#include "arch/ptx/warpgroups.cuh"
