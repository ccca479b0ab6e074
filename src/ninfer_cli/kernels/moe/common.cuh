// What the kernels of a mixture of experts share.
//
// A *bank* is the experts' matrices one after another, each laid out as any other matrix. A token and one of its
// experts make a *pair*. For a few tokens, moe/up.cu and moe/down.cu read each pair's expert straight from the bank.
// For more, moe/group.cu sorts the pairs by expert, and gemm/grouped.cu multiplies each *group* of them.
#pragma once

// A token has one for each of its experts, the best first, and then one with the shared expert's weight.
struct Choice {
  int expert;
  float weight;
};

// Sorted pairs that one block multiplies. Those that the grid has to spare are empty.
struct Group {
  int expert;
  int first;
  int pairs;
};
