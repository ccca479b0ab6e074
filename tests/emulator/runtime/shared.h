// The block's shared memory, and the async copies into it.
#pragma once

#include "block.h"
#include "faults.h"

namespace emulator {

constexpr int ROW_BYTES = 16;  // of an async copy, and of a row of ldmatrix

// Poisons the memory, and forgets the copies that the last block left unfinished.
void reset_shared_memory();

inline long long shared_offset(const void* pointer) {
  return reinterpret_cast<u64>(pointer) - reinterpret_cast<u64>(launch.shared);
}

inline void check_shared_row(const void* row, const char* what, Site site) {
  const long long offset = shared_offset(row);
  if (offset < 0 || offset + ROW_BYTES > launch.shared_bytes) {
    fail(site, "%s is outside shared memory: offset %lld of %u bytes", what, offset, launch.shared_bytes);
  }
  if (offset % ROW_BYTES != 0) {
    fail(site, "%s is misaligned: offset %lld of shared memory", what, offset);
  }
}

}  // namespace emulator
