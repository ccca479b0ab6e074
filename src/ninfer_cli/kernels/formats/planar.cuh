// Reads NInfer's own formats, other than those of grouped.cuh. docs/format.md describes their planes.
#pragma once

#include "scalings.cuh"

namespace formats {

// The index of a column's group in a plane of row_split_k128_v1 that has an item for every GROUP columns.
template <int COLUMNS, int GROUP>
__device__ inline u64 row_split_index(int row, int column) {
  constexpr int PADDED = ceil_div(COLUMNS, 128) * 128;
  return u64(row) * (PADDED / GROUP) + column / GROUP;
}

struct T2 : Tiles<Integers<2>, Scales<1>> {
  template <int COLUMNS>
  __device__ static Run read(const Planes& planes, int row, int column) {
    const u8* codes = planes.base + row_split_index<COLUMNS, 4>(row, column);
    const u16 scale = read_u16(planes.scales + row_split_index<COLUMNS, 128>(row, column) * sizeof(u16));
    return read_run(0, scale, [&](int k) { return read_field<2>(codes, k); });
  }
};

struct Q2 : Tiles<Integers<2>, Scales<1>> {
  template <int COLUMNS>
  __device__ static Run read(const Planes& planes, int row, int column) {
    const u8* codes = planes.base + row_split_index<COLUMNS, 4>(row, column);
    const u16 scale = read_u16(planes.scales + row_split_index<COLUMNS, 64>(row, column) * sizeof(u16));
    return read_negated(0, scale, [&](int k) { return read_field<2>(codes, k); });
  }
};

struct Mxfp8 : Tiles<E4M3, Scales<HALVES, true>> {
  template <int COLUMNS>
  __device__ static Run read(const Planes& planes, int row, int column) {
    const u8* codes = planes.base + row_split_index<COLUMNS, 1>(row, column);
    const u32 scale = widen_e8m0(planes.scales[row_split_index<COLUMNS, 32>(row, column)]);
    return read_run(0, scale, [&](int k) { return codes[k]; });
  }
};

// The second plane holds the scales.
struct Fp8Rows : Tiles<E4M3, Scales<1, true>> {
  template <int COLUMNS>
  __device__ static Run read(const Planes& planes, int row, int column) {
    const u8* codes = planes.base + u64(row) * COLUMNS;
    return read_run(column, read_u16(planes.high + row * sizeof(bf16)), [&](int k) { return codes[k]; });
  }
};

struct Fp8Interleaved : Tiles<E4M3, Scales<1>> {
  template <int COLUMNS>
  __device__ static Run read(const Planes& planes, int row, int column) {
    const u8* codes = planes.base + u64(row) * (COLUMNS + sizeof(u16));
    return read_run(column, read_u16(codes + COLUMNS), [&](int k) { return codes[k]; });
  }
};

// The host has put the block scales (the second plane) in row order. The third plane holds each row's 1 / divisor.
struct Nvfp4 : Tiles<RawE2M1, Fp8SubScales> {
  template <int COLUMNS>
  __device__ static Run read(const Planes& planes, int row, int column) {
    const u8* codes = planes.base + u64(row) * (COLUMNS / 2);
    Run run = read_run(column, read_u32(planes.scales + row * sizeof(float)), [&](int k) {
      return read_field<4>(codes, k);
    });
    run.sub_scale = planes.high[(u64(row) * COLUMNS + column) / QUARTER_COLUMNS];
    return run;
  }
};

}  // namespace formats
