#include "shared.h"

#include <string.h>

namespace emulator {
namespace {

// Enough for a single warp to fill the largest shared memory.
constexpr u32 MAX_COPIES = 512;

struct Copy {
  char bytes[ROW_BYTES];  // read when it is issued, so that a bad source is blamed on the right thread
  u32 offset;
  int group;
};

// One thread's unfinished copies are those from `landed` up to `issued`, in a ring.
struct Queue {
  u32 issued;
  u32 landed;
  int groups;
};

Queue queues[MAX_THREADS];
Copy rings[MAX_COPIES][MAX_THREADS];

Copy& copy_number(u32 number) {
  return rings[number % MAX_COPIES][thread_index.x];
}

}  // namespace

void reset_shared_memory() {
  memset(launch.shared, POISON, launch.shared_bytes);
  memset(queues, 0, launch.threads * sizeof(Queue));
}

void* shared_memory(u64 layout_bytes, Site site) {
  if (layout_bytes > launch.shared_bytes) {
    fail(site, "the layout takes %llu bytes of shared memory, but the launch has %u", layout_bytes,
         launch.shared_bytes);
  }
  return launch.shared;
}

u32 shared_address(const void* pointer, Site site) {
  const long long offset = shared_offset(pointer);
  if (offset < 0 || offset > launch.shared_bytes) {
    fail(site, "the pointer is outside shared memory");
  }
  return offset;
}

void cp_async(void* shared, const void* global, bool valid, Site site) {
  check_shared_row(shared, "the target of an async copy", site);
  Queue& queue = queues[thread_index.x];
  if (queue.issued - queue.landed == MAX_COPIES) {
    fail(site, "more than %u async copies are unfinished", MAX_COPIES);
  }
  Copy& copy = copy_number(queue.issued++);
  copy.offset = shared_offset(shared);
  copy.group = queue.groups;
  if (!valid) {
    memset(copy.bytes, 0, ROW_BYTES);
  } else if (reinterpret_cast<u64>(global) % ROW_BYTES != 0) {
    fail(site, "the source of an async copy is misaligned: address 0x%llx", reinterpret_cast<u64>(global));
  } else {
    memcpy(copy.bytes, global, ROW_BYTES);
  }
  memset(shared, POISON, ROW_BYTES);
}

void tma_load(void* shared, const void* global, int bytes, Site site) {
  check_shared_row(shared, "the start of a bulk copy's target", site);
  check_shared_row(static_cast<char*>(shared) + bytes - ROW_BYTES, "the end of a bulk copy's target", site);
  if (reinterpret_cast<u64>(global) % ROW_BYTES != 0) {
    fail(site, "the source of a bulk copy is misaligned: address 0x%llx", reinterpret_cast<u64>(global));
  }
  memcpy(shared, global, bytes);
}

void cp_async_commit() {
  ++queues[thread_index.x].groups;
}

void cp_async_wait(int pending) {
  Queue& queue = queues[thread_index.x];
  while (queue.landed != queue.issued && copy_number(queue.landed).group < queue.groups - pending) {
    const Copy& copy = copy_number(queue.landed++);
    memcpy(launch.shared + copy.offset, copy.bytes, ROW_BYTES);
  }
}

}  // namespace emulator
