// What Python calls.
#include "block.h"
#include "faults.h"

namespace emulator {

Index block_index;
Index grid_size;
Launch launch;

namespace {

void run_grid() {
  grid_size = launch.grid;
  const u64 plane = static_cast<u64>(grid_size.x) * grid_size.y;
  const u64 blocks = plane * grid_size.z;
  for (u64 step = 0; step < blocks; ++step) {
    const u64 block = launch.backwards ? blocks - 1 - step : step;
    block_index.x = block % grid_size.x;
    block_index.y = block % plane / grid_size.x;
    block_index.z = block / plane;
    run_block();
  }
}

}  // namespace

// Runs a grid, one block after another. The result is null, or the first mistake.
extern "C" const char* emulator_launch(const Launch* request) {
  launch = *request;
  return run_guarded(run_grid);
}

struct Span {
  const unsigned char* start;
  u64 bytes;
};

// The address of the first byte in the spans that is no longer poison, or null.
extern "C" const void* emulator_find_overwritten(const Span* spans, int count) {
  for (const Span* span = spans; span != spans + count; ++span) {
    unsigned char common = POISON;
    for (u64 offset = 0; offset < span->bytes; ++offset) {
      common &= span->start[offset];
    }
    if (common != POISON) {
      const unsigned char* byte = span->start;
      while (*byte == POISON) {
        ++byte;
      }
      return byte;
    }
  }
  return nullptr;
}

}  // namespace emulator
