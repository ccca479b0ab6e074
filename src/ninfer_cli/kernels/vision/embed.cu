// Normalises a patch's pixels, and starts its row of the residual with its interpolated position embedding.
//
// Parameters: MERGE, WIDTH, SIDE (of the table of positions), CHANNEL_VALUES (in a patch).
// Grid: (patches). `rows` and `columns` count tokens.

#include "vision/common.cuh"

constexpr int CHANNELS = 3;
constexpr int PATCH_VALUES = CHANNELS * CHANNEL_VALUES;
static_assert(CHANNEL_VALUES % VECTOR == 0 && WIDTH % VECTOR == 0);

// A pixel is byte * factor + offset.
struct Scaling {
  float factor;
  float offset;
};

// The two rows (or columns) of the position table that a row (or column) of patches is interpolated between.
struct Interpolation {
  int low;
  int high;
  float weight;  // of the high one

  __device__ Interpolation(int line, int lines) {
    const int steps = max(lines - 1, 1);
    low = line * (SIDE - 1) / steps;
    high = min(low + 1, SIDE - 1);
    weight = float(line * (SIDE - 1) - low * steps) / steps;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS)
    vision_embed(const u8* bytes, const Scaling* scalings, const float* position_table, int rows, int columns,
                 bf16* pixels, float* residual) {
  pdl_launch_dependents();
  pdl_wait();
  const u64 first = u64(blockIdx.x) * PATCH_VALUES;
  for (int at = threadIdx.x * VECTOR; at < PATCH_VALUES; at += THREADS * VECTOR) {
    const Scaling scaling = scalings[at / CHANNEL_VALUES];
    const u64 eight = load_as<u64>(bytes + first + at);
    Vector values;
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) {
      values.at[i] = fmaf(float(u8(eight >> 8 * i)), scaling.factor, scaling.offset);
    }
    values.store(pixels + first + at);
  }

  const Patch patch = Patch::at(blockIdx.x, columns);
  const Interpolation down(patch.row, rows * MERGE);
  const Interpolation across(patch.column, columns * MERGE);
  for (int at = threadIdx.x * VECTOR; at < WIDTH; at += THREADS * VECTOR) {
    auto along = [&](int line) {
      const float* start = position_table + line * SIDE * WIDTH + at;
      const Vector left = Vector::load(start + across.low * WIDTH);
      return left * (1.0f - across.weight) + Vector::load(start + across.high * WIDTH) * across.weight;
    };
    const Vector embedding = along(down.low) * (1.0f - down.weight) + along(down.high) * down.weight;
    embedding.store(residual + u64(blockIdx.x) * WIDTH + at);
  }
}
