// MMAs of a warp's 16 rows with matrices of operands in shared memory.
// Rows there are padded by one vector, which keeps ldmatrix free of bank conflicts.
#pragma once

constexpr int MMA_M = 16;
constexpr int MMA_N = 8;
constexpr int MMA_K = 16;
constexpr int QUAD = 4;  // the lanes that share a row of a C fragment

template <int WIDTH>
using PaddedRow = operand[WIDTH + VECTOR];

// Loads the A fragment of 16 rows, from `column` on.
template <int STRIDE>
__device__ inline void load_a_fragment(u32 (&a)[4], const operand (*rows)[STRIDE], int column) {
  const int lane = lane_index();
  ldmatrix_x4(a, &rows[lane % 16][column + lane / 16 * VECTOR]);
}

// Converts two neighbouring C fragments to one A fragment.
__device__ inline void to_a_fragment(u32 (&a)[4], const float (&left)[4], const float (&right)[4]) {
  a[0] = pack_operands(left[0], left[1]);
  a[1] = pack_operands(left[2], left[3]);
  a[2] = pack_operands(right[0], right[1]);
  a[3] = pack_operands(right[2], right[3]);
}

// sums[m][n] += sum over k < 16 of a[m][k] * rows[n][column + k].
template <int FRAGMENTS, int STRIDE>
__device__ inline void mma_nt(float (&sums)[FRAGMENTS][4], const u32 (&a)[4], const operand (*rows)[STRIDE],
                              int column) {
  const int lane = lane_index();
#pragma unroll
  for (int i = 0; i < FRAGMENTS; i += 2) {
    u32 b[4];
    ldmatrix_x4(b, &rows[(i + lane / 16) * MMA_N + lane % 8][column + lane / 8 % 2 * VECTOR]);
    mma(sums[i], a, b[0], b[1]);
    mma(sums[i + 1], a, b[2], b[3]);
  }
}

// sums[m][n] += sum over k < 16 of a[m][k] * rows[k][column + n].
template <int FRAGMENTS, int STRIDE>
__device__ inline void mma_nn(float (&sums)[FRAGMENTS][4], const u32 (&a)[4], const operand (*rows)[STRIDE],
                              int column = 0) {
  const int lane = lane_index();
#pragma unroll
  for (int i = 0; i < FRAGMENTS; i += 2) {
    u32 b[4];
    ldmatrix_x4_trans(b, &rows[lane % 16][column + (i + lane / 16) * MMA_N]);
    mma(sums[i], a, b[0], b[1]);
    mma(sums[i + 1], a, b[2], b[3]);
  }
}

// The block starts copying ROWS rows, of which those from `valid_rows` on become zeros. source(row) is a row's start.
template <int ROWS, int STRIDE, class Source>
__device__ inline void cp_async_rows(operand (&target)[ROWS][STRIDE], int valid_rows, Source source) {
  constexpr int ROW_RUNS = STRIDE / VECTOR - 1;
  constexpr bool EVEN = THREADS % ROW_RUNS == 0;  // then a thread keeps its column, and addresses fold to constants
#pragma unroll
  for (int round = 0; round < ceil_div(ROWS * ROW_RUNS, THREADS); ++round) {
    const u32 run = round * THREADS + threadIdx.x;
    const int row = EVEN ? round * (THREADS / ROW_RUNS) + threadIdx.x / ROW_RUNS : run / ROW_RUNS;
    const int column = (EVEN ? threadIdx.x : run) % ROW_RUNS * VECTOR;
    if (ROWS * ROW_RUNS % THREADS == 0 || row < ROWS) {
      cp_async_zfill(&target[row][column], source(row) + column, row < valid_rows);
    }
  }
}
