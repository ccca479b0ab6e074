// The types that compile-time parameters may name. Every kernel includes this before its parameters.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using bf16 = u16;     // the top half of a float; arithmetic goes through the helpers in common/numeric.cuh
using operand = u16;  // the tensor cores' input type: bf16, or fp16 on cards without it

constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xffffffffu;
constexpr int VECTOR_BYTES = 16;  // the widest load, and the size of a cp.async
constexpr int VECTOR = VECTOR_BYTES / sizeof(bf16);

#include "primitives.cuh"

#include "common/numeric.cuh"

#include "common/activations.cuh"

#include "formats/bfloat.cuh"
#include "formats/grouped.cuh"
#include "formats/matrix.cuh"

#include "gemm/epilogues.cuh"
