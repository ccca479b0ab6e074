// The formats that weights/pack.cu rewrites into a few shared kinds of tile: codes (codes.cuh), then a scaling
// (scalings.cuh). Only kernels that name one of these formats include this.
#pragma once

#include "ggml.cuh"
#include "ggml_grids.cuh"
#include "planar.cuh"
