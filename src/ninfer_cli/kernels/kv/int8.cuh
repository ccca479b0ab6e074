// NInfer's int8 KV format: codes within ±127, and an fp16 scale for each group of 64 values. Keys go through the
// Hadamard transform first. kv_cache.cuh describes the members.
//
// A plane is [token][HEAD_SIZE] bytes, each a code plus 128, and then [group][token] scales. In each *run* of 16
// values, the bytes of values i and i + 8 are neighbours: a *twin*. ldmatrix moves twins as it moves operands. Bytes 0
// and 2 of a register are then one pair of a B fragment and bytes 1 and 3 another, for keys and for transposed values.
#pragma once

#include "../hadamard.cuh"
#include "bf16.cuh"

struct Int8Kv {
  static constexpr bool CODED = true;
  static constexpr int GROUP_SIZE = 64;
  static constexpr int GROUPS = ceil_div(HEAD_SIZE, GROUP_SIZE);
  static constexpr int RUN = 2 * VECTOR;
  static constexpr int RUNS = HEAD_SIZE / RUN;
  static constexpr int GROUP_RUNS = GROUP_SIZE / RUN;
  static constexpr int TWINS = HEAD_SIZE / 2;
  static constexpr float LARGEST_CODE = 127.0f;
  static constexpr int CODE_OFFSET = 128;

  struct Plane {
    u16 twins[PAGE_TOKENS][TWINS];
    u16 scales[GROUPS][PAGE_TOKENS];
  };

  struct Page {
    Plane planes[2];
  };

  // Turns bytes into values with no conversion instruction: as byte 1 of the float BASE, a byte adds its own value.
  // The product of BASE + CODE_OFFSET and an fp16 is exact in fp32, so one fma gives exactly code * scale.
  struct Scale {
    static constexpr float BASE = 32768.0f;
    float factor;

    __device__ float decode(u32 word, int byte) const {
      constexpr u32 BASE_AROUND_BYTE = 0x7604;
      const u32 shifted = __byte_perm(word, __float_as_uint(BASE), BASE_AROUND_BYTE | byte << 4);
      return fmaf(__uint_as_float(shifted), factor, -(BASE + CODE_OFFSET) * factor);
    }
  };

  template <int KEYS>
  struct Tile {
    PaddedRow<TWINS> twins[KEYS];
    u16 scales[GROUPS][KEYS];

    // Scales are copied eight tokens at a time, so the unwritten ones are left out here.
    __device__ Scale scale(int row, int run, int valid) const {
      const float stored = half_to_float(scales[run / GROUP_RUNS][row]);
      return {row < valid ? stored : 0.0f};
    }
  };

  __device__ static Vector transform(const Vector& x) {
    return hadamard<HEAD_SIZE>(x);
  }

  __device__ static void append(Page& page, int plane, int token, const Vector& x) {
    const int lane = lane_index();
    const u16 stored_scale = group_scale(x);
    const float scale = half_to_float(stored_scale);
    u32 words[2] = {};
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      words[i / 4] |= u32(nearest_code(x.at[i], scale) + CODE_OFFSET) << (i % 4 * 8);
    }

    // Two lanes hold a run. The even one writes its first four twins, and the odd one the rest.
    constexpr u32 FIRST_TWINS = 0x5140;
    constexpr u32 LAST_TWINS = 0x7362;
    const bool odd = lane % 2;
    const u32 received = __shfl_xor_sync(ALL_LANES, odd ? words[0] : words[1], 1);
    const u32 low = odd ? received : words[0];
    const u32 high = odd ? words[1] : received;
    const uint2 twins = make_uint2(__byte_perm(low, high, FIRST_TWINS), __byte_perm(low, high, LAST_TWINS));
    const int column = lane * VECTOR;
    if (column < HEAD_SIZE) {
      store_as(&page.planes[plane].twins[token][column / 2], twins);
      if (column % GROUP_SIZE == 0) {
        page.planes[plane].scales[column / GROUP_SIZE][token] = stored_scale;
      }
    }
  }

  template <int KEYS>
  __device__ static void request(Tile<KEYS>& tile, const Page& page, int plane, int first_token, int valid) {
    constexpr int GROUP_COPIES = KEYS / VECTOR;
    static_assert(HEAD_SIZE % GROUP_SIZE == 0 && GROUPS * GROUP_COPIES <= THREADS);
    const Plane& source = page.planes[plane];
    const u16* first = source.twins[first_token];
    request_rows(tile.twins, valid, [&](int row) { return first + row * TWINS; });
    if (threadIdx.x < GROUPS * GROUP_COPIES) {
      const int group = threadIdx.x / GROUP_COPIES;
      const int row = threadIdx.x % GROUP_COPIES * VECTOR;
      copy_async(&tile.scales[group][row], &source.scales[group][first_token + row]);
    }
  }

  // Register 2r + h of a load is run r of the lane's key in fragment h.
  template <int FRAGMENTS, int KEYS>
  __device__ static void score(float (&scores)[FRAGMENTS][4], const PaddedRow<HEAD_SIZE>* queries,
                               const Tile<KEYS>& tile, int first, int valid) {
    static_assert(FRAGMENTS == 2, "a warp that reads codes takes 16 keys");
    const int key = first + lane_index() / QUAD;
#pragma unroll
    for (int group_run = 0; group_run < RUNS; group_run += GROUP_RUNS) {
      const Scale scales[2] = {tile.scale(key, group_run, valid), tile.scale(key + MMA_COLUMNS, group_run, valid)};
#pragma unroll
      for (int run = group_run; run < group_run + GROUP_RUNS; run += 2) {
        u32 words[4];
        load_rows(words, tile.twins + first, run * VECTOR);
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          u32 query[4];
          load_rows(query, queries, (run + r) * RUN);
#pragma unroll
          for (int h = 0; h < 2; ++h) {
            const u32 word = words[2 * r + h];
            mma(scores[h], query, pair(word, 0, scales[h], scales[h]), pair(word, 1, scales[h], scales[h]));
          }
        }
      }
    }
  }

  // Register 2r + h of a load is a twin of run r, for tokens 8h + 2c and 8h + 2c + 1 in lane 4g + c.
  template <int FRAGMENTS, int KEYS>
  __device__ static void mix(float (&outputs)[FRAGMENTS][4], const u32 (&weights)[4], const Tile<KEYS>& tile,
                             int first, int valid) {
    const int lane = lane_index();
#pragma unroll
    for (int group_run = 0; group_run < RUNS; group_run += GROUP_RUNS) {
      Scale scales[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        scales[i] = tile.scale(first + i / 2 * MMA_COLUMNS + lane % QUAD * 2 + i % 2, group_run, valid);
      }
#pragma unroll
      for (int run = group_run; run < group_run + GROUP_RUNS; run += 2) {
        u32 words[4];
        load_matrices_transposed(words, &tile.twins[first + lane % 16][(run + lane / 16) * VECTOR]);
#pragma unroll
        for (int r = 0; r < 2; ++r) {
#pragma unroll
          for (int side = 0; side < 2; ++side) {
            const u32 early = pair(words[2 * r], side, scales[0], scales[1]);
            const u32 late = pair(words[2 * r + 1], side, scales[2], scales[3]);
            mma(outputs[2 * (run + r) + side], weights, early, late);
          }
        }
      }
    }
  }

  // A thread takes a *piece* of a row: a whole group, or less if that would leave threads idle. Neighbouring threads
  // take neighbouring rows, whose padding keeps them in different banks.
  template <int KEYS>
  __device__ static void expand(Bf16Kv::Tile<KEYS>& operands, const Tile<KEYS>& tile, int /* plane */, int valid) {
    constexpr int THREAD_RUNS = KEYS * RUNS / THREADS;
    constexpr int PIECE_RUNS = THREAD_RUNS >= GROUP_RUNS ? GROUP_RUNS : THREAD_RUNS >= 2 ? 2 : 1;
    constexpr int PIECES = KEYS * RUNS / PIECE_RUNS;
#pragma unroll 1
    for (u32 piece = threadIdx.x; piece < PIECES; piece += THREADS) {
      const int row = piece % KEYS;
      const int first_run = piece / KEYS * PIECE_RUNS;
      const Scale scale = tile.scale(row, first_run, valid);
      uint4 runs[PIECE_RUNS];
#pragma unroll
      for (int i = 0; i < PIECE_RUNS; ++i) {
        runs[i] = load_as<uint4>(&tile.twins[row][(first_run + i) * VECTOR]);
      }
#pragma unroll
      for (int i = 0; i < 2 * PIECE_RUNS; ++i) {
        const uint4& run = runs[i / 2];
        const uint4 pairs = make_uint4(pair(run.x, i % 2, scale, scale), pair(run.y, i % 2, scale, scale),
                                       pair(run.z, i % 2, scale, scale), pair(run.w, i % 2, scale, scale));
        store_as(&operands.rows[row][first_run * RUN + i * VECTOR], pairs);
      }
    }
  }

 private:
  // The operands from one side of each of a word's two twins.
  __device__ static u32 pair(u32 word, int side, Scale low, Scale high) {
    return pack_operands(low.decode(word, side), high.decode(word, side + 2));
  }

  // One correction makes the quotient exact enough to see ties, without the branches of a division.
  __device__ static int nearest_code(float value, float scale) {
    const float inverse = fast_reciprocal(scale);
    const float estimate = value * inverse;
    const float quotient = fmaf(fmaf(-estimate, scale, value), inverse, estimate);
    const float code = fminf(fmaxf(rintf(quotient), -LARGEST_CODE), LARGEST_CODE);
    return scale > 0.0f ? int(code) : 0;
  }

  // It saturates, and is NaN for a group that is not all finite. Magnitudes are compared as bits: fmaxf drops a NaN.
  __device__ static u16 group_scale(const Vector& x) {
    constexpr float LARGEST_HALF = 65504.0f;
    constexpr u16 HALF_NAN = 0x7e00;
    u32 bits = 0;
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      bits = max(bits, __float_as_uint(x.at[i]) & 0x7fffffffu);
    }
    bits = reduce_lanes<GROUP_SIZE / VECTOR>(bits, [](u32 a, u32 b) { return max(a, b); });
    const float largest = __uint_as_float(bits);
    return isfinite(largest) ? nearest_half(fminf(largest / LARGEST_CODE, LARGEST_HALF)) : HALF_NAN;
  }

  // For a value from 0 to fp16's largest. Adding a power of two rounds away the bits that fp16 lacks, ties to even.
  __device__ static u16 nearest_half(float value) {
    constexpr int EXTRA_BITS = 13;
    constexpr u32 EXPONENT = 0x7f800000u;
    constexpr float SMALLEST_NORMAL = 0x1p-14f;
    constexpr float TO_HALF_BIAS = 0x1p-112f;
    const float power = fmaxf(__uint_as_float(__float_as_uint(value) & EXPONENT), SMALLEST_NORMAL) * (1 << EXTRA_BITS);
    const float rounded = (value + power) - power;
    return static_cast<u16>(__float_as_uint(rounded * TO_HALF_BIAS) >> EXTRA_BITS);
  }
};
