// Where a patch lies in its image. Needs the parameter MERGE.
//
// Patches are listed token by token, and a token's MERGE x MERGE patches row by row.
#pragma once

struct Patch {
  int row;
  int column;

  // `columns` counts tokens.
  __device__ static Patch at(int index, int columns) {
    const int token = index / (MERGE * MERGE);
    return {token / columns * MERGE + index / MERGE % MERGE, token % columns * MERGE + index % MERGE};
  }
};
