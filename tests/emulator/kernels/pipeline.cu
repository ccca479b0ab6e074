// Commits three groups of one copy, the second of them zeros, and shows the slots after each wait.

constexpr int GROUPS = 3;

struct Shared {
  uint4 slots[GROUPS];
};

__device__ void show(uint4* out, const Shared& shared) {
  for (int slot = 0; slot < GROUPS; ++slot) {
    out[slot] = shared.slots[slot];
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) pipeline(uint4* out, const uint4* in) {
  Shared& shared = shared_memory<Shared>();
  pdl_wait();
  show(out, shared);
  for (int slot = 0; slot < GROUPS; ++slot) {
    const bool valid = slot != 1;
    shared.slots[slot] = make_uint4(7, 7, 7, 7);
    cp_async_zfill(&shared.slots[slot], valid ? in + slot : nullptr, valid);
    cp_async_commit();
  }
  cp_async_wait<2>();
  show(out + GROUPS, shared);
  cp_async_wait<0>();
  show(out + 2 * GROUPS, shared);
}
