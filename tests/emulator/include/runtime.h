// What the runtime library offers to kernels. It includes nothing, because every kernel parses it.
#pragma once

namespace emulator {

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

constexpr int WARP = 32;

struct Index {
  u32 x;
  u32 y;
  u32 z;
};

// A line of a kernel, for error messages. As a default argument, `here()` is the line of the call.
struct Site {
  const char* file;
  int line;
};

constexpr Site here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
  return {file, line};
}

extern Index thread_index;
extern Index block_index;
extern Index grid_size;

void* shared_memory(u64 layout_bytes, Site site);
u32 shared_address(const void* pointer, Site site);
void pdl_wait();

// Lets the other warps run, for a thread that polls. It fails after too many `tries`.
void give_way(int tries, Site site);

// These suspend the thread until the others have arrived. Results come back through pointers.
void sync_block(bool vote, Site site);
bool any_voted_in_block();
void sync_warp(u32 mask, Site site);
void shuffle(u32 mask, u64* value, int source_lane, Site site);
void ballot(u32 mask, u32* vote, Site site);
void mma(float* c, const u32* a, u32 b0, u32 b1, Site site);
void mma_m16n8k8(float* c, u32 top, u32 bottom, u32 b, Site site);
void mma_m8n8k4(float* d, u32 a0, u32 a1, u32 b0, u32 b1, bool along_k, Site site);
void mma_s8(int* c, const u32* a, u32 b0, u32 b1, Site site);
void mma_fp4(float* c, const u32* a_then_b, u32 a_scales, u32 b_scales, Site site);
void ldmatrix_x4(u32* matrices, const void* row, bool transposed, Site site);
void movmatrix_trans(u32* matrix, Site site);

void cp_async(void* shared, const void* global, bool valid, Site site);
void tma_load(void* shared, const void* global, int bytes, Site site);
void cp_async_commit();
void cp_async_wait(int pending);

float half_to_float(u16 half);
u32 pack_bf16x2(float low, float high);
u32 pack_fp16x2(float low, float high);
u32 fma_x2(u32 a, u32 b, u32 c);
u32 permute_bytes(u32 low, u32 high, u32 selector);
void sincospi(float x, float* sine, float* cosine);

}  // namespace emulator
