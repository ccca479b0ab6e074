// Reads the blocks of ggml, other than those with grids. A block type has VALUES, SIZE in bytes, the Layout of its
// tiles, and read(block, first), which gives the run that starts at value `first`.
#pragma once

#include "scalings.cuh"

namespace formats {

constexpr int SUPER_BLOCK = 256;

template <class Block>
struct Ggml : Block::Layout {
  template <int COLUMNS>
  __device__ static Run read(const Planes& planes, int row, int column) {
    const u64 block = u64(row) * (COLUMNS / Block::VALUES) + column / Block::VALUES;
    return Block::read(planes.base + block * Block::SIZE, column % Block::VALUES);
  }
};

// Rows whose blocks are followed by an fp32 scale, which takes the place of the blocks' own scale of one.
template <class Block>
struct ScaledGgml : Block::Layout {
  template <int COLUMNS>
  __device__ static Run read(const Planes& planes, int row, int column) {
    constexpr int SCALE = COLUMNS / Block::VALUES * Block::SIZE;
    const u8* blocks = planes.base + u64(row) * (SCALE + sizeof(float));
    Run run = Block::read(blocks + column / Block::VALUES * Block::SIZE, column % Block::VALUES);
    run.scale = read_u32(blocks + SCALE);
    return run;
  }
};

// Reads a code of Q4_0 to Q5_1, less its zero point. The fifth bits, if any, are stored before the low four.
template <int BITS>
__device__ inline int small_block_code(const u8* bytes, int k) {
  if constexpr (BITS == 4) {
    return read_layered<4, 16>(bytes, k) - 8;
  } else {
    return (read_layered<4, 16>(bytes + 4, k) | read_field<1>(bytes, k) << 4) - 16;
  }
}

// Q4_0, Q5_0 and Q8_0: a scale, then the codes.
template <int BITS>
struct SymmetricBlock {
  static constexpr int VALUES = 32;
  static constexpr int SIZE = 2 + VALUES * BITS / 8;
  using Layout = Tiles<Integers<BITS>, Scales<HALVES>>;

  __device__ static Run read(const u8* block, int first) {
    return read_run(first, read_u16(block), [&](int k) {
      return BITS == 8 ? block[2 + k] : small_block_code<BITS>(block + 2, k);
    });
  }
};

// Q4_1 and Q5_1: a scale, a minimum, then the codes.
template <int BITS>
struct MinimumBlock {
  static constexpr int VALUES = 32;
  static constexpr int SIZE = 4 + VALUES * BITS / 8;
  using Layout = Tiles<Integers<BITS>, Offsets<1 << (BITS - 1)>>;

  __device__ static Run read(const u8* block, int first) {
    const u16 scale = read_u16(block);
    const bool zero_scale = half_to_float(scale) == 0.0f;
    Run run = read_run(first, scale, [&](int k) { return zero_scale ? 0 : small_block_code<BITS>(block + 4, k); });
    run.sub_scale = 1;
    run.min_scale = read_u16(block + 2);
    run.sub_min = -1;
    return run;
  }
};

struct BlockQ2_K {
  static constexpr int VALUES = SUPER_BLOCK;
  static constexpr int CODES = 16, SCALE = 80, MIN_SCALE = 82, SIZE = 84;
  using Layout = Tiles<Integers<2>, FourBitSubScales<2>>;

  __device__ static Run read(const u8* block, int first) {
    Run run = read_run(first, read_u16(block + SCALE), [&](int k) {
      return read_layered<2, 32>(block + CODES, k) - 2;
    });
    run.sub_scale = block[first / 16] % 16;
    run.min_scale = read_u16(block + MIN_SCALE);
    run.sub_min = block[first / 16] / 16;
    return run;
  }
};

struct BlockQ3_K {
  static constexpr int VALUES = SUPER_BLOCK;
  static constexpr int LOW_BITS = 32, SUB_SCALES = 96, SUB_SCALES_HIGH = 104, SCALE = 108, SIZE = 110;
  using Layout = Tiles<Integers<3>, SubScales<QUARTER_COLUMNS, u32>>;

  __device__ static Run read(const u8* block, int first) {
    Run run = read_run(first, read_u16(block + SCALE), [&](int k) {
      return (read_layered<2, 32>(block + LOW_BITS, k) | read_layered<1, 32>(block, k) << 2) - 4;
    });
    const int group = first / 16;
    run.sub_scale =
        (read_layered<4, 8>(block + SUB_SCALES, group) | read_layered<2, 4>(block + SUB_SCALES_HIGH, group) << 4) - 32;
    return run;
  }
};

// Q4_K and Q5_K.
template <int BITS>
struct MinimumSuperBlock {
  static constexpr int VALUES = SUPER_BLOCK;
  static constexpr int MIN_SCALE = 2, SUB_SCALES = 4, HIGH_BITS = 16;
  static constexpr int SIZE = HIGH_BITS + VALUES * BITS / 8;
  static constexpr int LOW_BITS = SIZE - VALUES / 2;
  static constexpr int ZERO_POINT = 1 << (BITS - 1);
  using Layout = Tiles<Integers<BITS>, SixBitSubScales<ZERO_POINT>>;

  // The first four sub-scales (which = 0) are the low bits of four bytes, and the first four sub-mins of the next four.
  // The other four of each have their top two bits above those, and their low four in the last four bytes.
  __device__ static int six_bits(const u8* bytes, int group, int which) {
    const int own = bytes[4 * which + group % 4];
    return group < 4 ? own % 64 : own / 64 * 16 | (bytes[8 + group % 4] >> 4 * which) % 16;
  }

  __device__ static Run read(const u8* block, int first) {
    Run run = read_run(first, read_u16(block), [&](int k) {
      const int high = BITS == 5 ? read_layered<1, 32>(block + HIGH_BITS, k) : 0;
      return (read_layered<4, 32>(block + LOW_BITS, k) | high << 4) - ZERO_POINT;
    });
    run.sub_scale = six_bits(block + SUB_SCALES, first / 32, 0);
    run.min_scale = read_u16(block + MIN_SCALE);
    run.sub_min = six_bits(block + SUB_SCALES, first / 32, 1);
    return run;
  }
};

struct BlockQ6_K {
  static constexpr int VALUES = SUPER_BLOCK;
  static constexpr int HIGH_BITS = 128, SUB_SCALES = 192, SCALE = 208, SIZE = 210;
  using Layout = Tiles<Integers<6>, SubScales<QUARTER_COLUMNS, u32>>;

  __device__ static Run read(const u8* block, int first) {
    Run run = read_run(first, read_u16(block + SCALE), [&](int k) {
      return (read_layered<4, 64>(block, k) | read_layered<2, 32>(block + HIGH_BITS, k) << 4) - 32;
    });
    run.sub_scale = static_cast<signed char>(block[SUB_SCALES + first / 16]);
    return run;
  }
};

struct BlockIQ4_NL {
  static constexpr int VALUES = 32;
  static constexpr int CODES = 2, SIZE = 18;
  using Layout = Tiles<Iq4Codes, Scales<HALVES>>;

  __device__ static Run read(const u8* block, int first) {
    return read_run(first, read_u16(block), [&](int k) { return read_layered<4, 16>(block + CODES, k); });
  }
};

struct BlockIQ4_XS {
  static constexpr int VALUES = SUPER_BLOCK;
  static constexpr int SUB_SCALES_HIGH = 2, SUB_SCALES = 4, CODES = 8, SIZE = 136;
  using Layout = Tiles<Iq4Codes, SubScales<HALF_COLUMNS, u32>>;

  __device__ static Run read(const u8* block, int first) {
    Run run = read_run(first, read_u16(block), [&](int k) { return read_layered<4, 16>(block + CODES, k); });
    run.sub_scale =
        (read_field<4>(block + SUB_SCALES, first / 32) | read_field<2>(block + SUB_SCALES_HIGH, first / 32) << 4) - 32;
    return run;
  }
};

struct BlockMxfp4 {
  static constexpr int VALUES = 32;
  static constexpr int CODES = 1, SIZE = 17;
  using Layout = Tiles<E2M1, Scales<HALVES, true>>;

  __device__ static Run read(const u8* block, int first) {
    return read_run(first, widen_e8m0(block[0]), [&](int k) { return read_layered<4, 16>(block + CODES, k); });
  }
};

struct BlockNvfp4 {
  static constexpr int VALUES = 64;
  static constexpr int CODES = 4, SIZE = 36;
  static constexpr int NOT_A_NUMBER = 0x7f;
  using Layout = Tiles<RawE2M1, Fp8SubScales>;

  __device__ static Run read(const u8* block, int first) {
    Run run = read_run(first, __float_as_uint(1.0f), [&](int k) { return read_layered<4, 8>(block + CODES, k); });
    run.sub_scale = block[first / 16] == NOT_A_NUMBER ? 0 : block[first / 16];
    return run;
  }
};

// A block is one value, so a run spans eight.
struct BlockF8 {
  static constexpr int VALUES = 1;
  static constexpr int SIZE = 1;
  using Layout = Tiles<E4M3, WideScales>;

  __device__ static Run read(const u8* block, int first) {
    return read_run(first, __float_as_uint(1.0f), [&](int k) { return block[k]; });
  }
};

// A set bit is 1, and a clear one -1.
struct BlockQ1_0 {
  static constexpr int VALUES = 128;
  static constexpr int CODES = 2, SIZE = 18;
  using Layout = Tiles<Integers<2>, Scales<1>>;

  __device__ static Run read(const u8* block, int first) {
    return read_run(first, read_u16(block), [&](int k) { return 2 * read_field<1>(block + CODES, k) - 1; });
  }
};

struct BlockQ2_0 {
  static constexpr int VALUES = 64;
  static constexpr int CODES = 2, SIZE = 18;
  using Layout = Tiles<Integers<2>, Scales<1>>;

  __device__ static Run read(const u8* block, int first) {
    return read_negated(first, read_u16(block), [&](int k) { return read_field<2>(block + CODES, k); });
  }
};

// Bytes are fractions in base 3. Sixteen bytes give their first digits, then their second and so on; then eight do,
// and then two.
struct BlockPtq1_0 {
  static constexpr int VALUES = 128;
  static constexpr int SCALE = 26, SIZE = 28;
  static constexpr int DIGITS = 5;
  using Layout = Tiles<Integers<2>, Scales<1>>;

  __device__ static Run read(const u8* block, int first) {
    const int start = first < 16 * DIGITS ? 0 : first < 24 * DIGITS ? 16 : 24;
    const int width = start == 0 ? 16 : start == 16 ? 8 : 2;
    return read_run(first - start * DIGITS, read_u16(block + SCALE), [&](int k) {
      u8 fraction = block[start + k % width];
      for (int digit = 0; digit < k / width; ++digit) {
        fraction *= 3;
      }
      return fraction * 3 / 256 - 1;
    });
  }
};

using Q4_0 = Ggml<SymmetricBlock<4>>;
using Q5_0 = Ggml<SymmetricBlock<5>>;
using Q8_0 = Ggml<SymmetricBlock<8>>;
using Q4_1 = Ggml<MinimumBlock<4>>;
using Q5_1 = Ggml<MinimumBlock<5>>;
using Q2_K = Ggml<BlockQ2_K>;
using Q3_K = Ggml<BlockQ3_K>;
using Q4_K = Ggml<MinimumSuperBlock<4>>;
using Q5_K = Ggml<MinimumSuperBlock<5>>;
using Q6_K = Ggml<BlockQ6_K>;
using IQ4_NL = Ggml<BlockIQ4_NL>;
using IQ4_XS = Ggml<BlockIQ4_XS>;
using MXFP4 = Ggml<BlockMxfp4>;
using NVFP4 = Ggml<BlockNvfp4>;
using NVFP4_SCALED = ScaledGgml<BlockNvfp4>;
using F8_E4M3 = Ggml<BlockF8>;
using F8_E4M3_SCALED = ScaledGgml<BlockF8>;
using Q1_0 = Ggml<BlockQ1_0>;
using Q2_0 = Ggml<BlockQ2_0>;
using PTQ1_0 = Ggml<BlockPtq1_0>;

}  // namespace formats
