"""A cuBLAS GEMM in NumPy."""

from collections.abc import Callable

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from ninfer_cli.gpu.device import Bytes, Gemm, Pointer
from tests.emulator.errors import EmulatorError

OPERANDS = {"bf16": ml_dtypes.bfloat16, "fp16": np.float16, "fp8": ml_dtypes.float8_e4m3fn, "int8": np.int8}


def multiply(gemm: Gemm, memory: Callable[[Pointer, int], Bytes]) -> None:
    """`memory(start, size)` gives those bytes. The result is written into the ones that it gives for `gemm.y`."""

    def matrix(start: Pointer, rows: int, columns: int, stride: int, dtype: DTypeLike) -> NDArray:
        item = np.dtype(dtype).itemsize
        if stride < columns or start % item:
            raise EmulatorError(f"a gemm operand of {columns} columns has stride {stride} and address {start:#x}")
        data = memory(start, ((rows - 1) * stride + columns) * item)
        return np.ndarray((rows, columns), dtype, data, strides=(stride * item, item))

    operand = OPERANDS[gemm.operands]
    if gemm.operands == "fp16" and not gemm.y_is_fp32:
        raise EmulatorError("cuBLAS makes no bf16 from fp16 operands")
    x = matrix(gemm.x, gemm.tokens, gemm.columns, gemm.x_stride, operand)
    weights = matrix(gemm.weights, gemm.rows, gemm.columns, gemm.weights_stride, operand)
    if gemm.operands == "int8":
        matrix(gemm.y, gemm.tokens, gemm.rows, gemm.y_stride, np.int32)[:] = x.astype(float) @ weights.astype(float).T
        return
    y = matrix(gemm.y, gemm.tokens, gemm.rows, gemm.y_stride, np.float32 if gemm.y_is_fp32 else ml_dtypes.bfloat16)
    with np.errstate(all="ignore"):
        product = x.astype(np.float32) @ weights.astype(np.float32).T
        if gemm.x_scales:
            product *= matrix(gemm.x_scales, gemm.tokens, 1, 1, np.float32)
            product *= matrix(gemm.weights_scales, 1, gemm.rows, gemm.rows, np.float32)
        y[:] = product + y.astype(np.float32) if gemm.accumulate else product
