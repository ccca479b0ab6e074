"""The names of the types in `kernels/gemm/epilogues.cuh`."""

STORE_BF16 = "StoreBf16"
STORE_FP32 = "StoreFp32"
STORE_FP32_NO_NORM = "StoreFp32NoNorm"
STORE_SWIGLU = "StoreSwiglu"
ADD_RESIDUAL = "AddResidual"
