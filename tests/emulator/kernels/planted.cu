// Reverses two tiles of THREADS vectors through one slot of shared memory, with the mistake of that number.

enum Mistake {
  NONE,
  NO_WAIT,
  NO_COMMIT,
  WAIT_TOO_SHORT,
  NO_BARRIER_AFTER_WAIT,
  NO_BARRIER_BEFORE_REUSE,
  NO_STORE,
  NO_PDL_WAIT,
  COPY_FROM_MISALIGNED,
  COPY_TO_MISALIGNED,
  COPY_PAST_SHARED,
  MATRIX_ROW_MISALIGNED,
  MATRIX_ROW_IN_GLOBAL,
  VECTOR_MISALIGNED,
  INDEX_PAST_ARRAY,
  STORE_PAST_SHARED,
  LAYOUT_TOO_LARGE,
  LOAD_PAST_GLOBAL,
  STORE_BEFORE_GLOBAL,
  SHUFFLE_AFTER_RETURN,
  SHUFFLE_AGAINST_BARRIER,
  DIVERGENT_MMA,
  MASK_WITHOUT_CALLER,
  SHIFT_TOO_FAR,
  DIVISION_BY_ZERO,
  STACK_OVERFLOW,
};

constexpr int TILES = 2;

struct Shared {
  uint4 slot[THREADS];
};

template <class T>
__device__ T* shifted(T* pointer, int bytes) {
  return reinterpret_cast<T*>(reinterpret_cast<u64>(pointer) + bytes);
}

__device__ __noinline__ int recurse(int depth) {
  volatile int frame[256];
  frame[0] = depth;
  return depth < 0 ? 0 : recurse(depth + 1) + frame[0];
}

// The mistakes that stop a launch. `zero` hides values from the compiler.
__device__ void fault(int mistake, uint4* out, const uint4* in, int zero) {
  uint4* slot = shared_memory<Shared>().slot;
  u32 fragment[4] = {};
  float sums[4] = {};
  switch (mistake) {
    case COPY_FROM_MISALIGNED:
      cp_async(slot, shifted(in, 8));
      break;
    case COPY_TO_MISALIGNED:
      cp_async(shifted(slot, 8), in);
      break;
    case COPY_PAST_SHARED:
      cp_async(slot + THREADS, in);
      break;
    case MATRIX_ROW_MISALIGNED:
      ldmatrix_x4(fragment, shifted(slot, 2));
      break;
    case MATRIX_ROW_IN_GLOBAL:
      ldmatrix_x4(fragment, in);
      break;
    case VECTOR_MISALIGNED:
      *out = *shifted(in, 8);
      break;
    case INDEX_PAST_ARRAY:
      out->x = fragment[4 + zero];
      break;
    case STORE_PAST_SHARED:
      slot[THREADS] = *in;
      break;
    case LAYOUT_TOO_LARGE:
      *out = shared_memory<uint4[THREADS + 1]>()[0];
      break;
    case LOAD_PAST_GLOBAL:
      *out = in[TILES * THREADS];
      break;
    case STORE_BEFORE_GLOBAL:
      out[-1] = *in;
      break;
    case SHUFFLE_AGAINST_BARRIER:
      if (threadIdx.x == 3) {
        __syncthreads();
      }
      __shfl_sync(ALL_LANES, zero, 0);
      break;
    case DIVERGENT_MMA:
      if (threadIdx.x % 2 == 0) {
        mma(sums, fragment, 0, 0);
      } else {
        mma(sums, fragment, 1, 1);
      }
      break;
    case MASK_WITHOUT_CALLER:
      __syncwarp(1);
      break;
    case SHIFT_TOO_FAR:
      out->x = in->x >> (32 + zero);
      break;
    case DIVISION_BY_ZERO:
      out->x = in->x / zero;
      break;
    case STACK_OVERFLOW:
      out->x = recurse(zero);
      break;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) planted(uint4* out, const uint4* in, int mistake, int zero) {
  Shared& shared = shared_memory<Shared>();
  if (mistake != NO_PDL_WAIT) {
    pdl_wait();
  }
  if (mistake == SHUFFLE_AFTER_RETURN && threadIdx.x == 3) {
    return;
  }
  __shfl_sync(ALL_LANES, zero, 0);
  fault(mistake, out, in, zero);

  for (int tile = 0; tile < TILES; ++tile) {
    cp_async(&shared.slot[threadIdx.x], in + tile * THREADS + threadIdx.x);
    if (mistake != NO_COMMIT) {
      cp_async_commit();
    }
    if (mistake == WAIT_TOO_SHORT) {
      cp_async_wait<1>();
    } else if (mistake != NO_WAIT) {
      cp_async_wait<0>();
    }
    if (mistake != NO_BARRIER_AFTER_WAIT) {
      __syncthreads();
    }
    if (mistake != NO_STORE || threadIdx.x != 3) {
      out[tile * THREADS + threadIdx.x] = shared.slot[THREADS - 1 - threadIdx.x];
    }
    if (mistake != NO_BARRIER_BEFORE_REUSE) {
      __syncthreads();
    }
  }
}
