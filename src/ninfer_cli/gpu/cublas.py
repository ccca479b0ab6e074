"""bf16 and fp16 GEMMs by cuBLAS, through CuPy's bindings."""

from contextlib import suppress

import numpy as np

from ninfer_cli.base.errors import GpuError, NinferError
from ninfer_cli.gpu.compile.toolchain import INSTALL_HINT
from ninfer_cli.gpu.device import Gemm

# Values of cuBLAS's enumerations.
AS_STORED, TRANSPOSED = 0, 1
FP32, FP16, BF16 = 0, 2, 14
COMPUTE_FP32 = 68
DEFAULT_ALGORITHM = -1
FULL_PRECISION_REDUCTIONS = 16

OPERAND_TYPES = {"bf16": BF16, "fp16": FP16}
ZERO, ONE = np.zeros(1, np.float32), np.ones(1, np.float32)


class Cublas:
    """A handle, which works on CuPy's current stream. Making the first one loads the library, which is slow."""

    def __init__(self) -> None:
        try:
            from cupy_backends.cuda.libs import cublas

            self._handle = cublas.create()
        except (ImportError, RuntimeError) as error:
            raise NinferError(f"cuBLAS cannot start ({error}); free some GPU memory, or {INSTALL_HINT}") from error
        self._library = cublas
        cublas.setMathMode(self._handle, FULL_PRECISION_REDUCTIONS)

    def multiply(self, gemm: Gemm) -> None:
        """cuBLAS is column-major, so it sees `y^T = weights x^T`."""
        operand = OPERAND_TYPES[gemm.operands]
        try:
            self._library.gemmEx(
                *(self._handle, TRANSPOSED, AS_STORED),
                *(gemm.rows, gemm.tokens, gemm.columns),
                ONE.ctypes.data,
                *(gemm.weights, operand, gemm.weights_stride),
                *(gemm.x, operand, gemm.x_stride),
                (ONE if gemm.accumulate else ZERO).ctypes.data,
                *(gemm.y, FP32 if gemm.y_is_fp32 else BF16, gemm.y_stride),
                *(COMPUTE_FP32, DEFAULT_ALGORITHM),
            )
        except self._library.CUBLASError as error:
            raise GpuError(f"the GPU failed: {error}") from error

    def close(self) -> None:
        with suppress(self._library.CUBLASError):  # as it does on a lost GPU
            self._library.destroy(self._handle)
