"""W8A8 GEMMs by cuBLASLt, which CuPy has no bindings for."""

import ctypes
from ctypes import byref, c_float, c_int, c_int8, c_int64, c_size_t, c_void_p
from functools import cache, lru_cache
from typing import Any, NamedTuple

from ninfer_cli.base.errors import GpuError, NinferError
from ninfer_cli.gpu.compile.toolchain import INSTALL_HINT
from ninfer_cli.gpu.device import Gemm, Pointer

# Values of the library's enumerations.
FP32, INT8, INT32, BF16, E4M3 = 0, 3, 10, 14, 28
COMPUTE_FP32, COMPUTE_INT32 = 68, 72
TRANSPOSE_FIRST, FAST_ACCUMULATION = 3, 25
WEIGHTS_SCALES, X_SCALES, WEIGHTS_SCALE_MODE, X_SCALE_MODE = 17, 18, 31, 32
TRANSPOSED = 1
OUTER_VECTOR = 3

KEPT_LAYOUTS = 256
WORKSPACE_BYTES = 32 << 20


class _Types(NamedTuple):
    operand: int
    result: int
    compute: int
    scalar: int
    scalar_type: Any


TYPES = {
    "fp8": _Types(E4M3, BF16, COMPUTE_FP32, FP32, c_float),
    "int8": _Types(INT8, INT32, COMPUTE_INT32, INT32, c_int),
}


class _Owned(c_void_p):
    """A cuBLASLt object, which is destroyed with its last reference."""

    destroy: Any = None

    def __del__(self) -> None:
        if self.destroy is not None:
            self.destroy(self)


class CublasLt:
    def __init__(self, stream: int, workspace: Pointer) -> None:
        try:
            from cuda.pathfinder import load_nvidia_dynamic_lib

            self._library = ctypes.CDLL(load_nvidia_dynamic_lib("cublasLt").abs_path)
        except (ImportError, OSError, RuntimeError) as error:
            raise NinferError(
                f"cuBLASLt cannot be loaded ({error}); pass --no-prefill-a8, or {INSTALL_HINT}"
            ) from error
        self._stream = c_void_p(stream)
        self._workspace = c_void_p(workspace)
        self._handle = self._create("")
        self._operation = cache(self._new_operation)
        self._layout = lru_cache(KEPT_LAYOUTS)(self._new_layout)

    def multiply(self, gemm: Gemm) -> None:
        """The library is column-major, so it sees `y^T = weights x^T`."""
        types = TYPES[gemm.operands]
        weights = c_void_p(gemm.weights), self._layout(types.operand, gemm.columns, gemm.rows, gemm.weights_stride)
        x = c_void_p(gemm.x), self._layout(types.operand, gemm.columns, gemm.tokens, gemm.x_stride)
        y = (
            c_void_p(gemm.y),
            self._layout(FP32 if gemm.y_is_fp32 else types.result, gemm.rows, gemm.tokens, gemm.y_stride),
        )
        alpha, beta = byref(types.scalar_type(1)), byref(types.scalar_type(gemm.accumulate))
        operation = self._operation(gemm.operands, gemm.weights_scales, gemm.x_scales)
        self._call(
            "Matmul",
            *(self._handle, operation, alpha, *weights, *x, beta, *y, *y),
            *(None, self._workspace, c_size_t(WORKSPACE_BYTES), self._stream),
        )

    def _new_operation(self, operands: str, weights_scales: Pointer, x_scales: Pointer) -> _Owned:
        operation = self._create("MatmulDesc", TYPES[operands].compute, TYPES[operands].scalar)
        settings: dict[int, Any] = {TRANSPOSE_FIRST: c_int(TRANSPOSED), FAST_ACCUMULATION: c_int8(operands == "fp8")}
        if x_scales:
            settings |= {WEIGHTS_SCALE_MODE: c_int(OUTER_VECTOR), X_SCALE_MODE: c_int(OUTER_VECTOR)}
            settings |= {WEIGHTS_SCALES: c_void_p(weights_scales), X_SCALES: c_void_p(x_scales)}
        for attribute, value in settings.items():
            self._call("MatmulDescSetAttribute", operation, attribute, byref(value), c_size_t(ctypes.sizeof(value)))
        return operation

    def _new_layout(self, kind: int, height: int, width: int, stride: int) -> _Owned:
        return self._create("MatrixLayout", kind, c_int64(height), c_int64(width), c_int64(stride))

    def _create(self, kind: str, *arguments: object) -> _Owned:
        owned = _Owned()
        self._call(f"{kind}Create", byref(owned), *arguments)
        owned.destroy = self._library[f"cublasLt{kind}Destroy"]
        return owned

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, f"cublasLt{name}")(*arguments):
            raise GpuError(f"the GPU failed: cublasLt{name} gave status {status}; --no-prefill-a8 does without it")
