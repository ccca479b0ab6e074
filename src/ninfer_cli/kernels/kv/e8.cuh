// Keys of two bits a value. Each *block* of eight is a root of the E8 lattice, nudged along one axis and lengthened:
// round((4 root ± axis) * 2^((length - 8) / 3) / 2). Each group of 64 has an fp16 scale.
//
// A unit is a block: the root's number, then a bit for a negative nudge, three for its axis and four for the length.
// So field j of unit u is value 8u + j, where the plane has column 8j + u, and queries are transposed to match.
#pragma once

#include "int4.cuh"
#include "packed.cuh"

namespace kv {

// Roots 0 to 111 are ±e_i ±e_j: four for each i < j in order, with bits 1 and 0 set for plus. The other 128 are
// (±1/2)^8 with an even number of minuses: a bit for each of the first seven.
struct Roots {
  static constexpr int SPARSE = 112;
  static constexpr u32 ZEROS = 0x11111111u * Int4::CODE_OFFSET;
  u32 nibbles[256];  // four times each root, as Int4 codes

  __device__ static constexpr int sparse_number(int i, int j, bool i_plus, bool j_plus) {
    return 4 * (i * (2 * VECTOR - 1 - i) / 2 + j - i - 1) + 2 * i_plus + j_plus;
  }

  // Not a constructor: NVRTC leaves a table that has one as zeros.
  __device__ static constexpr Roots all() {
    Roots roots = {};
    for (int i = 0; i < VECTOR; ++i) {
      for (int j = i + 1; j < VECTOR; ++j) {
        for (int plus = 0; plus < 4; ++plus) {
          roots.nibbles[sparse_number(i, j, plus / 2, plus % 2)] = ZEROS + at(i, 4, plus / 2) + at(j, 4, plus % 2);
        }
      }
    }
    for (int minuses = 0; minuses < 128; ++minuses) {
      u32 root = ZEROS;
      bool odd = false;
      for (int i = 0; i < VECTOR; ++i) {
        const bool minus = i < VECTOR - 1 ? minuses >> i & 1 : odd;
        odd = odd != minus;
        root += at(i, 2, !minus);
      }
      roots.nibbles[SPARSE + minuses] = root;
    }
    return roots;
  }

  // Returns the term that adds or subtracts `amount` in nibble i.
  __device__ static constexpr u32 at(int i, u32 amount, bool plus) {
    return (plus ? amount : 0 - amount) << 4 * i;
  }
};

__device__ inline u32 root_nibbles(u32 number) {
  static constexpr Roots ROOTS = Roots::all();
  return ROOTS.nibbles[number];
}

struct E8Root {
  static constexpr int BITS = 2;
  static constexpr int GROUP_SIZE = 64;
  static constexpr float MAX_CODE = 13.0f;
  static constexpr int SIGN_AT = 8;
  static constexpr int AXIS_AT = 9;
  static constexpr int LENGTH_AT = 12;
  using Scale = HalfScale;

  // Swaps a value's index in its lane with the lane's index among eight, a bit at a time.
  __device__ static Vector transposed(Vector x) {
#pragma unroll
    for (int bit = 1; bit < VECTOR; bit *= 2) {
      const bool upper = lane_index() & bit;
#pragma unroll
      for (int i = 0; i < VECTOR; ++i) {
        if ((i & bit) == 0) {
          const float received = __shfl_xor_sync(ALL_LANES, upper ? x.at[i] : x.at[i | bit], bit);
          x.at[i] = upper ? received : x.at[i];
          x.at[i | bit] = upper ? x.at[i | bit] : received;
        }
      }
    }
    return x;
  }

  // A lane quantises one block, and supplies the whole unit whose number is its `field`.
  __device__ static Scale encode(u32 (&fields)[VECTOR], int field, const Vector& arranged) {
    constexpr float SHORTEST = 0.08f;
    const Vector block = transposed(arranged);
    const float largest = abs_max<GROUP_SIZE>(block);
    const Scale scale = Scale::nearest(largest / Int4::MAX_CODE, largest);
    const float ratio = sqrtf(block.sum_of_squares() / VECTOR) / scale.value();
    const u32 length = u32(fminf(fmaxf(rintf(3.0f * log2f(ratio) + 8.0f), 1.0f), 15.0f));
    const u32 root = nearest_root(block);
    const u32 unit = root | nudge(block, root) | length << LENGTH_AT;
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      fields[i] = i == field && scale.value() > 0.0f && ratio >= SHORTEST ? unit : 0;
    }
    return scale;
  }

  // Adding ROUNDER rounds to an integer. Stretches are rounded to operands, which moves no product past a tie, and the
  // stretch of length 0 rounds everything to zero.
  __device__ static void decode(u32 (&pairs)[VECTOR], u32 word) {
    constexpr u32 HALVES[2] = {0x5410, 0x7632};
    constexpr float ROUNDER = 1.5f * (1 << OPERAND_MANTISSA);
    constexpr u32 UP = operand_pair(ROUNDER);
    constexpr u32 DOWN = operand_pair(-ROUNDER);
    const u32 stretches = pack_operands(stretch(word), stretch(word >> 16));
    const u32 low = nudged_root(word);
    const u32 high = nudged_root(word >> 16);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      u32 codes[4];
      Int4::decode(codes, __byte_perm(low, high, HALVES[half]));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        pairs[4 * half + i] = fma_x2(fma_x2(codes[i], stretches, UP), ONES, DOWN);
      }
    }
  }

 private:
  __device__ static float stretch(u32 unit) {
    return fast_exp2(fmaf(float(unit >> LENGTH_AT & 15), 1.0f / 3, -8.0f / 3 - 1));
  }

  __device__ static u32 nudged_root(u32 unit) {
    return root_nibbles(unit & 0xff) + Roots::at(unit >> AXIS_AT & 7, 1, !(unit >> SIGN_AT & 1));
  }

  // Returns the index of the first largest magnitude, other than `except`.
  __device__ static int top(const Vector& x, int except, float& value) {
    int index = except == 0;
    value = except == 0 ? x.at[1] : x.at[0];
#pragma unroll
    for (int i = 1; i < VECTOR; ++i) {
      const bool better = i != except && fabsf(x.at[i]) > fabsf(value);
      index = better ? i : index;
      value = better ? x.at[i] : value;
    }
    return index;
  }

  // The best sparse root has the two largest values. The best of the others has the block's own signs, or all but
  // that of its smallest value.
  __device__ static u32 nearest_root(const Vector& x) {
    float a;
    float b;
    const int i = top(x, -1, a);
    const int j = top(x, i, b);
    const int sparse = i < j ? Roots::sparse_number(i, j, a > 0, b > 0) : Roots::sparse_number(j, i, b > 0, a > 0);
    u32 minuses = 0;
    u32 weakest = 1;
    float smallest = fabsf(x.at[0]);
    float half_sum = 0.0f;
#pragma unroll
    for (int k = 0; k < VECTOR; ++k) {
      minuses |= u32(x.at[k] < 0.0f) << k;
      weakest = fabsf(x.at[k]) < smallest ? 1 << k : weakest;
      smallest = fminf(smallest, fabsf(x.at[k]));
      half_sum += 0.5f * fabsf(x.at[k]);
    }
    const bool odd = __popc(minuses) % 2;
    const int dense = Roots::SPARSE + (odd ? minuses ^ weakest : minuses) % 128;
    return fabsf(a) + fabsf(b) >= (odd ? half_sum - smallest : half_sum) ? sparse : dense;
  }

  // The nudge follows the largest component of the error. A sparse root has equal errors on its two axes: the first
  // wins.
  __device__ static u32 nudge(const Vector& x, u32 number) {
    const u32 nibbles = root_nibbles(number);
    Vector root;
    float dot = 0.0f;
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      root.at[i] = 0.25f * (int(nibbles >> 4 * i & 15) - Int4::CODE_OFFSET);
      dot = fmaf(root.at[i], x.at[i], dot);
    }
    Vector left;
    bool seen = false;
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      const bool whole = fabsf(root.at[i]) == 1.0f;
      left.at[i] = whole && seen ? 0.0f : fmaf(-0.5f * dot, root.at[i], x.at[i]);
      seen = seen || whole;
    }
    float value;
    const int axis = top(left, -1, value);
    return axis << AXIS_AT | u32(value < 0.0f) << SIGN_AT;
  }
};

struct E8Keys : Packed<E8Root> {
  __device__ static Vector arrange(const Vector& x) {
    return E8Root::transposed(x);
  }
};

}  // namespace kv
