// Runs each matrix instruction once in every warp. Inputs and outputs are the registers of the threads, in order.

constexpr int SIDE = 8;

struct Shared {
  alignas(VECTOR_BYTES) bf16 rows[THREADS][SIDE];
};

struct Registers {
  u32 a[4];
  u32 b[2];
  float c[4];
  u32 loaded[4];
  u32 loaded_transposed[4];
  u32 a0_transposed;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    matrix_instructions(Registers* registers, const bf16* rows, const int* row_of_thread) {
  Shared& shared = shared_memory<Shared>();
  pdl_wait();
  cp_async(shared.rows[threadIdx.x], rows + threadIdx.x * SIDE);
  cp_async_commit();
  cp_async_wait<0>();
  __syncthreads();

  Registers own = registers[threadIdx.x];
  mma(own.c, own.a, own.b[0], own.b[1]);
  ldmatrix_x4(own.loaded, shared.rows[row_of_thread[threadIdx.x]]);
  ldmatrix_x4_trans(own.loaded_transposed, shared.rows[row_of_thread[threadIdx.x]]);
  own.a0_transposed = movmatrix_trans(own.a[0]);
  registers[threadIdx.x] = own;
}
