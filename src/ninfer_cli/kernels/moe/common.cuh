// Types that the MoE kernels share.
//
// A layer's expert weights lie one after another, or in the cache of moe/cache.cuh, each laid out as any other matrix.
// A token and one of its experts make a *pair*. For a few tokens, moe/up.cu and moe/down.cu run a GEMV for each pair.
// For more, moe/group.cu sorts the pairs by expert, and gemm/grouped.cu multiplies each *group* of them.
#pragma once

// A token has TOP_K + 1 choices: its experts, the best first, and then the weight of any shared expert.
struct Choice {
  int expert;
  float weight;
};

// A run of sorted pairs with one expert, which one block multiplies. The grid's unused groups have no pairs.
struct Group {
  int expert;
  int first;
  int pairs;
};
