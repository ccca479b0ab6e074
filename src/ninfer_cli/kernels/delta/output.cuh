// The order of the value heads in DeltaNet's output. Needs the parameter TILED, which `DeltaNet.tiled` describes.
#pragma once

#include "delta/common.cuh"

__device__ inline int place_of(int head) {
  return TILED ? head % GROUP * KEY_HEADS + head / GROUP : head;
}

__device__ inline int head_at(int place) {
  return TILED ? place % KEY_HEADS * GROUP + place / KEY_HEADS : place;
}
