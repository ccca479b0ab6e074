// Warp-wide operations. Each lane leaves its operands and suspends; the last to arrive computes for all of them.
#include <string.h>

#include "block.h"
#include "faults.h"
#include "shared.h"

namespace emulator {
namespace {

constexpr u32 ALL_LANES = ~0u;
constexpr int QUAD = 4;  // lane = QUAD * g + c in every fragment
constexpr int SIDE = 8;  // of the square matrices that fragments are made of
constexpr int MATRICES = 4;

enum Operation { SYNC, SHUFFLE, BALLOT, MMA, LOAD, LOAD_TRANSPOSED, TRANSPOSE };
const char* const NAMES[] = {"__syncwarp", "a shuffle", "a vote", "mma", "ldmatrix", "ldmatrix.trans", "movmatrix"};

// Only the running warp has lanes at a warp operation, unless the block is deadlocked. So one set serves all warps.
struct {
  u64 key[WARP];  // lanes meet if their keys are equal
  void* result[WARP];
  int source_lane[WARP];
  const void* row[WARP];
  u32 a[MATRICES][WARP];
  u32 b[2][WARP];
  u32 scales[2][WARP];  // of A and of B
} operands;

template <class T>
T* result(int lane) {
  return static_cast<T*>(operands.result[lane]);
}

bool has(u32 mask, int lane) {
  return (mask >> lane & 1) != 0;
}

bool all_have_key(u32 mask, u64 key) {
  u64 difference = 0;
  for (int lane = 0; lane < WARP; ++lane) {
    difference |= has(mask, lane) ? operands.key[lane] ^ key : 0;
  }
  return difference == 0;
}

// Callers end with this, so that it and the switch of fibres are tail calls.
template <void (*COMPUTE)(u32 mask)>
inline void meet(Operation operation, u32 mask, Site site) {
  const int lane = current_lane();
  if (!has(mask, lane)) {
    fail(site, "the mask %08x of %s leaves out the calling lane", mask, NAMES[operation]);
  }
  // Matrix instructions need the whole warp at the same instruction; the others only at one of the same kind.
  const bool aligned = operation >= MMA;
  Warp& warp = current_warp();
  if (!aligned) {
    mask &= warp.lanes;
  }
  const u64 key = static_cast<u64>(operation) << 32 | (aligned ? site.line : mask);
  operands.key[lane] = key;
  note_wait(NAMES[operation], site);
  warp.at_warp_operation |= 1u << lane;
  if ((warp.at_warp_operation & mask) != mask || !all_have_key(mask, key)) {
    return suspend();
  }
  COMPUTE(mask);
  warp.at_warp_operation &= ~mask;
  warp.ready |= mask;
}

inline void leave_fragments(void* c, const u32* a, u32 b0, u32 b1) {
  const int lane = current_lane();
  operands.result[lane] = c;
  for (int matrix = 0; matrix < MATRICES; ++matrix) {
    operands.a[matrix][lane] = a[matrix];
  }
  operands.b[0][lane] = b0;
  operands.b[1][lane] = b1;
}

void compute_nothing(u32) {}

// A lane that reads from outside the mask gets poison.
__attribute__((noinline)) void compute_shuffle(u32 mask) {
  u64 values[WARP];
  for (int lane = 0; lane < WARP; ++lane) {
    values[lane] = has(mask, lane) ? *result<u64>(lane) : ~0ull;
  }
  for (int lane = 0; lane < WARP; ++lane) {
    if (has(mask, lane)) {
      *result<u64>(lane) = values[operands.source_lane[lane]];
    }
  }
}

__attribute__((noinline)) void compute_ballot(u32 mask) {
  u32 votes = 0;
  for (int lane = 0; lane < WARP; ++lane) {
    votes |= has(mask, lane) ? *result<u32>(lane) << lane : 0;
  }
  for (int lane = 0; lane < WARP; ++lane) {
    if (has(mask, lane)) {
      *result<u32>(lane) = votes;
    }
  }
}

// One register from each lane, in the order of the lanes, is a row-major 8 x 8 matrix of bf16.
void widen(float (&matrix)[SIDE][SIDE], const u32 (&registers)[WARP]) {
  u16 halves[SIDE * SIDE];
  u32 bits[SIDE * SIDE];
  memcpy(halves, registers, sizeof(halves));
  for (int element = 0; element < SIDE * SIDE; ++element) {
    bits[element] = static_cast<u32>(halves[element]) << 16;
  }
  memcpy(matrix, bits, sizeof(bits));
}

// For each half of k, a[2 * half] is [row][k], a[2 * half + 1] is [row - 8][k] and b[half] is [column][k].
__attribute__((noinline)) void compute_mma(u32) {
  using Columns = float __attribute__((vector_size(4 * sizeof(float))));
  constexpr int PARTS = SIDE * sizeof(float) / sizeof(Columns);
  constexpr int PART = SIDE / PARTS;

  float a[MATRICES][SIDE][SIDE];
  for (int matrix = 0; matrix < MATRICES; ++matrix) {
    widen(a[matrix], operands.a[matrix]);
  }
  Columns b[2][SIDE][PARTS];
  for (int half = 0; half < 2; ++half) {
    float by_column[SIDE][SIDE];
    widen(by_column, operands.b[half]);
    for (int k = 0; k < SIDE; ++k) {
      for (int column = 0; column < SIDE; ++column) {
        b[half][k][column / PART][column % PART] = by_column[column][k];
      }
    }
  }
  for (int g = 0; g < SIDE; ++g) {
    Columns sums[2][PARTS] = {};
    for (int half = 0; half < 2; ++half) {
      for (int k = 0; k < SIDE; ++k) {
        for (int part = 0; part < PARTS; ++part) {
          sums[0][part] += a[2 * half][g][k] * b[half][k][part];
          sums[1][part] += a[2 * half + 1][g][k] * b[half][k][part];
        }
      }
    }
    for (int c = 0; c < QUAD; ++c) {
      float* fragment = result<float>(QUAD * g + c);
      for (int element = 0; element < 4; ++element) {
        const int column = 2 * c + element % 2;
        fragment[element] += sums[element / 2][column / PART][column % PART];
      }
    }
  }
}

// The same for signed bytes, four to a register.
__attribute__((noinline)) void compute_bytes(u32) {
  signed char a[MATRICES][SIDE][4 * QUAD];
  signed char b[2][SIDE][4 * QUAD];
  memcpy(a, operands.a, sizeof(a));
  memcpy(b, operands.b, sizeof(b));
  for (int lane = 0; lane < WARP; ++lane) {
    for (int element = 0; element < 4; ++element) {
      int sum = 0;
      for (int half = 0; half < 2; ++half) {
        for (int k = 0; k < 4 * QUAD; ++k) {
          sum += a[2 * half + element / 2][lane / QUAD][k] * b[half][2 * (lane % QUAD) + element % 2][k];
        }
      }
      result<int>(lane)[element] += sum;
    }
  }
}

// The fp16 values of two registers from each lane.
void widen_halves(float (&values)[WARP][4], const u32 (&first)[WARP], const u32 (&second)[WARP]) {
  for (int lane = 0; lane < WARP; ++lane) {
    values[lane][0] = half_to_float(first[lane]);
    values[lane][1] = half_to_float(first[lane] >> 16);
    values[lane][2] = half_to_float(second[lane]);
    values[lane][3] = half_to_float(second[lane] >> 16);
  }
}

// Element i of A is at row g + 8 * (i / 2) and k = 2c + i % 2, and element i of B at the same k and column g.
__attribute__((noinline)) void compute_m16n8k8(u32) {
  float a[WARP][4];
  float b[WARP][4];
  widen_halves(a, operands.a[0], operands.a[1]);
  widen_halves(b, operands.b[0], operands.b[0]);
  for (int lane = 0; lane < WARP; ++lane) {
    for (int i = 0; i < 4; ++i) {
      const int g = lane / QUAD;
      const int column = lane % QUAD * 2 + i % 2;
      float sum = 0.0f;
      for (int k = 0; k < SIDE; ++k) {
        sum += a[QUAD * g + k / 2][i / 2 * 2 + k % 2] * b[QUAD * column + k / 2][k % 2];
      }
      result<float>(lane)[i] += sum;
    }
  }
}

// Column-major A and row-major B: lane k of a product's lower quad holds rows (or columns) 0 to 3 at that k, and lane k
// of its upper quad the other four.
template <bool ALONG_K>
__attribute__((noinline)) void compute_m8n8k4(u32) {
  constexpr int UPPER = WARP / 2;
  float a[WARP][4];
  float b[WARP][4];
  widen_halves(a, operands.a[0], operands.a[1]);
  widen_halves(b, operands.b[0], operands.b[1]);
  for (int lane = 0; lane < WARP; ++lane) {
    const int lower_quad = lane % UPPER / QUAD * QUAD;
    for (int i = 0; i < SIDE; ++i) {
      const int row = (lane & 1) + (i & 2) + (lane < UPPER ? 0 : 4);
      const int column = (i & 4) + (lane & 2) + (i & 1);
      float sum = 0.0f;
      for (int k = 0; k < QUAD; ++k) {
        const auto value = [&](const float (&operand)[WARP][4], int line) {
          const int quad = lower_quad + line / 4 * UPPER;
          return ALONG_K ? operand[quad + line % 4][k] : operand[quad + k][line % 4];
        };
        sum += value(a, row) * value(b, column);
      }
      result<float>(lane)[i] += sum;
    }
  }
}

// Code `index` of a register of E2M1 codes, times the step that goes with its k.
float fp4_value(u32 codes, int index, u32 scales, int k) {
  constexpr float LEVELS[] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6};
  const u32 code = codes >> 4 * index & 15;
  const u32 step = scales >> 8 * (k / 16) & 127;
  const float magnitude = step < 8 ? __builtin_ldexpf(step, -9) : __builtin_ldexpf(8 + step % 8, int(step / 8) - 10);
  return (step == 127 ? __builtin_nanf("") : magnitude) * (code < 8 ? LEVELS[code] : -LEVELS[code - 8]);
}

__attribute__((noinline)) void compute_fp4(u32) {
  constexpr int DEPTH = 64;
  float a[2 * SIDE][DEPTH];
  float b[SIDE][DEPTH];
  for (int g = 0; g < SIDE; ++g) {
    for (int k = 0; k < DEPTH; ++k) {
      const int lane = QUAD * g + k / SIDE % QUAD;
      const int half = k / (DEPTH / 2);
      a[g][k] = fp4_value(operands.a[2 * half][lane], k % SIDE, operands.scales[0][QUAD * g], k);
      a[g + SIDE][k] = fp4_value(operands.a[2 * half + 1][lane], k % SIDE, operands.scales[0][QUAD * g + 1], k);
      b[g][k] = fp4_value(operands.b[half][lane], k % SIDE, operands.scales[1][QUAD * g], k);
    }
  }
  for (int lane = 0; lane < WARP; ++lane) {
    for (int i = 0; i < 4; ++i) {
      float sum = 0.0f;
      for (int k = 0; k < DEPTH; ++k) {
        sum += a[lane / QUAD + i / 2 * SIDE][k] * b[lane % QUAD * 2 + i % 2][k];
      }
      result<float>(lane)[i] += sum;
    }
  }
}

// Gives each lane its pair of a matrix, as register `number` of its result.
template <bool TRANSPOSED>
void distribute(const u16 (&matrix)[SIDE][SIDE], int number) {
  for (int g = 0; g < SIDE; ++g) {
    for (int c = 0; c < QUAD; ++c) {
      const u32 low = TRANSPOSED ? matrix[2 * c][g] : matrix[g][2 * c];
      const u32 high = TRANSPOSED ? matrix[2 * c + 1][g] : matrix[g][2 * c + 1];
      result<u32>(QUAD * g + c)[number] = high << 16 | low;
    }
  }
}

template <bool TRANSPOSED>
__attribute__((noinline)) void compute_load(u32) {
  for (int number = 0; number < MATRICES; ++number) {
    u16 matrix[SIDE][SIDE];
    for (int row = 0; row < SIDE; ++row) {
      memcpy(matrix[row], operands.row[SIDE * number + row], ROW_BYTES);
    }
    distribute<TRANSPOSED>(matrix, number);
  }
}

__attribute__((noinline)) void compute_transpose(u32) {
  u16 matrix[SIDE][SIDE];
  memcpy(matrix, operands.a[0], sizeof(matrix));
  distribute<true>(matrix, 0);
}

}  // namespace

void sync_warp(u32 mask, Site site) {
  meet<compute_nothing>(SYNC, mask, site);
}

void shuffle(u32 mask, u64* value, int source_lane, Site site) {
  operands.result[current_lane()] = value;
  operands.source_lane[current_lane()] = source_lane;
  meet<compute_shuffle>(SHUFFLE, mask, site);
}

void ballot(u32 mask, u32* vote, Site site) {
  operands.result[current_lane()] = vote;
  meet<compute_ballot>(BALLOT, mask, site);
}

void mma(float* c, const u32* a, u32 b0, u32 b1, Site site) {
  leave_fragments(c, a, b0, b1);
  meet<compute_mma>(MMA, ALL_LANES, site);
}

void mma_s8(int* c, const u32* a, u32 b0, u32 b1, Site site) {
  leave_fragments(c, a, b0, b1);
  meet<compute_bytes>(MMA, ALL_LANES, site);
}

void mma_m16n8k8(float* c, u32 top, u32 bottom, u32 b, Site site) {
  const int lane = current_lane();
  operands.result[lane] = c;
  operands.a[0][lane] = top;
  operands.a[1][lane] = bottom;
  operands.b[0][lane] = b;
  meet<compute_m16n8k8>(MMA, ALL_LANES, site);
}

void mma_m8n8k4(float* d, u32 a0, u32 a1, u32 b0, u32 b1, bool along_k, Site site) {
  const int lane = current_lane();
  operands.result[lane] = d;
  operands.a[0][lane] = a0;
  operands.a[1][lane] = a1;
  operands.b[0][lane] = b0;
  operands.b[1][lane] = b1;
  if (along_k) {
    meet<compute_m8n8k4<true>>(MMA, ALL_LANES, site);
  } else {
    meet<compute_m8n8k4<false>>(MMA, ALL_LANES, site);
  }
}

void mma_fp4(float* c, const u32* a_then_b, u32 a_scales, u32 b_scales, Site site) {
  leave_fragments(c, a_then_b, a_then_b[MATRICES], a_then_b[MATRICES + 1]);
  operands.scales[0][current_lane()] = a_scales;
  operands.scales[1][current_lane()] = b_scales;
  meet<compute_fp4>(MMA, ALL_LANES, site);
}

void ldmatrix_x4(u32* matrices, const void* row, bool transposed, Site site) {
  check_shared_row(row, "a row of ldmatrix", site);
  operands.result[current_lane()] = matrices;
  operands.row[current_lane()] = row;
  if (transposed) {
    meet<compute_load<true>>(LOAD_TRANSPOSED, ALL_LANES, site);
  } else {
    meet<compute_load<false>>(LOAD, ALL_LANES, site);
  }
}

void movmatrix_trans(u32* matrix, Site site) {
  operands.result[current_lane()] = matrix;
  operands.a[0][current_lane()] = *matrix;
  meet<compute_transpose>(TRANSPOSE, ALL_LANES, site);
}

}  // namespace emulator
