// Codes of a sign and one of eight magnitudes, looked up by permuting bytes.
#pragma once

#include "rounding.cuh"

namespace kv {

// Field j has its level in bits 4j to 4j + 2. The signs of fields 0 to 3 are bits 7, 15, 3 and 11: the tops of the
// bytes of the unit, and of the unit moved up by a nibble.
template <class Levels>
struct SignedLevels {
  static constexpr int BITS = 4;

  __device__ static u32 to_field(int field, u32 level, float value) {
    const u32 negative = value < 0.0f;
    return level << field * BITS | negative << (field % 2 * 8 + (field < 2 ? 7 : 3));
  }

  // A lookup takes two fields of both units, and gives the low or the high bytes of their four operands.
  __device__ static void decode(u32 (&pairs)[4], u32 word) {
    constexpr u32 TABLES[2][2] = {{table(0, 0), table(0, 4)}, {table(1, 0), table(1, 4)}};
    constexpr u32 BY_FIELDS = 0x3120;
    constexpr u32 EVEN_BYTES = 0x6240;
    constexpr u32 ODD_BYTES = 0x7351;
    constexpr u32 LEVELS = 0x77777777u;
    constexpr u32 SIGNS = 0x80808080u;
    const u32 levels = __byte_perm(word, 0, BY_FIELDS) & LEVELS;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const u32 low = permute_bytes(TABLES[0][0], TABLES[0][1], levels >> 16 * i);
      const u32 high = and_or(word << BITS * i, SIGNS, permute_bytes(TABLES[1][0], TABLES[1][1], levels >> 16 * i));
      pairs[2 * i] = __byte_perm(low, high, EVEN_BYTES);
      pairs[2 * i + 1] = __byte_perm(low, high, ODD_BYTES);
    }
  }

 private:
  __device__ static constexpr u32 table(int byte, int first_level) {
    u32 bytes = 0;
    for (int i = 0; i < 4; ++i) {
      bytes |= (operand_bits(Levels::magnitude(first_level + i)) >> 8 * byte & 0xff) << 8 * i;
    }
    return bytes;
  }
};

// The Lloyd-Max levels of a normal distribution. Each group of 64 has the fp16 scale that fits it best.
struct Lloyd : SignedLevels<Lloyd> {
  static constexpr int GROUP_SIZE = 64;
  static constexpr float MAX_CODE = 127.0f;
  using Scale = HalfScale;

  __device__ static constexpr float magnitude(int level) {
    constexpr float MAGNITUDES[] = {6, 18, 31, 44, 58, 75, 96, 127};
    return MAGNITUDES[level];
  }

  __device__ static Scale encode(u32 (&fields)[VECTOR], int field, const Vector& x) {
    constexpr int LANES = GROUP_SIZE / VECTOR;
    constexpr float THRESHOLDS[] = {0.25825f, 0.52245f, 0.79960f, 1.09930f, 1.43715f, 1.84355f, 2.40080f};
    const float rms = sqrtf(warp_sum<LANES>(x.sum_of_squares()) / GROUP_SIZE);
    float dot = 0.0f;
    float squares = 0.0f;
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      u32 level = 0;
      float code = magnitude(0);
#pragma unroll
      for (int next = 1; next < 8; ++next) {
        const bool reached = fabsf(x.at[i]) >= THRESHOLDS[next - 1] * rms;
        level = reached ? next : level;
        code = reached ? magnitude(next) : code;
      }
      fields[i] = to_field(field, level, x.at[i]);
      dot = fmaf(fabsf(x.at[i]), code, dot);
      squares = fmaf(code, code, squares);
    }
    const float fitted = warp_sum<LANES>(dot) / warp_sum<LANES>(squares);
    return Scale::nearest(fitted, abs_max<GROUP_SIZE>(x));
  }
};

// E2M1 codes, and an E4M3 scale for each group of 16.
struct Fp4 : SignedLevels<Fp4> {
  static constexpr int GROUP_SIZE = 16;
  static constexpr float MAX_CODE = 6.0f;
  using Scale = ByteScale;

  __device__ static constexpr float magnitude(int level) {
    constexpr float MAGNITUDES[] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6};
    return MAGNITUDES[level];
  }

  __device__ static Scale encode(u32 (&fields)[VECTOR], int field, const Vector& x) {
    constexpr float MIN_SCALE = 0x1p-9f;
    const float largest = abs_max<GROUP_SIZE>(x);
    const Scale scale = Scale::nearest(fmaxf(largest / MAX_CODE, MIN_SCALE), largest);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      const u32 level = E2M1::nearest(fminf(quotient(fabsf(x.at[i]), scale.value()), MAX_CODE));
      fields[i] = to_field(field, level, x.at[i]);
    }
    return scale;
  }
};

}  // namespace kv
