// Types that the MoE kernels share.
//
// A layer's expert weights lie one after another, or in the cache of moe/cache.cuh, each laid out as any other matrix.
// A token and one of its experts make a *pair*. For a few tokens, moe/up.cu and moe/down.cu run a GEMV for each pair.
// For more, moe/sort.cu sorts the pairs by expert, and a grouped GEMM multiplies each *group* of them.
#pragma once

// A token has TOP_K + 1 choices: its experts, the best first, and then the weight of any shared expert.
struct Choice {
  int expert;
  float weight;
};

constexpr int SHARED_EXPERT = -1;

// A run of sorted pairs with one expert, which are multiplied together. Unused groups come last, and have no pairs.
struct __align__(16) Group {
  int expert;
  int first;
  int pairs;
  int members;  // where the list of its pairs' tokens starts
};
