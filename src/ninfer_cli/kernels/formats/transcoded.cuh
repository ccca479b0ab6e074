// The formats that weights/pack.cu rewrites into a few shared kinds of tile: codes (codes.cuh), and after them what scales
// the codes (scalings.cuh). Only kernels that name one of these formats include this.
#pragma once

#include "ggml.cuh"
#include "ggml_grids.cuh"
#include "planar.cuh"
