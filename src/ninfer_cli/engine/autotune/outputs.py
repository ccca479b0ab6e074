"""Reads what an operation wrote, and says whether two candidates wrote the same."""

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from ninfer_cli.gpu.device import Device, Pointer
from ninfer_cli.ops.cuda.gemm.launch import Hidden
from ninfer_cli.ops.cuda.runtime.workspace import Rows
from ninfer_cli.ops.protocol import Floats

CHECKED_TOKENS = 64
"""How many of a pass's last tokens are compared. That is where a partial tile would be."""
ROW_ERROR = 0.02
"""The tolerance as a share of a row's norm. bf16 rounding reaches 0.008 when cuBLAS computes a SwiGLU's inputs."""
VALUE_ERROR = 0.04
"""The tolerance for one value, as a share of its row's largest."""


def read_output(device: Device, result: object) -> Floats:
    """Download the result of a call of `Ops`, as [tokens, values]."""
    if isinstance(result, Hidden):
        width = result.normed.width
        return _read(device, result.residual, result.normed.tokens, width, width, np.float32)
    if isinstance(result, Rows):
        return _read(device, result.pointer, result.tokens, result.width, result.stride, ml_dtypes.bfloat16)
    assert isinstance(result, list)
    return np.concatenate([read_output(device, part) for part in result], axis=1)


def matches(actual: Floats, expected: Floats) -> bool:
    """Whether two outputs differ only by rounding. A value that is not finite, in either, is a mismatch."""
    if not (np.isfinite(actual).all() and np.isfinite(expected).all()):
        return False
    with np.errstate(over="ignore"):
        error = actual - expected
        rows_agree = np.linalg.norm(error, axis=1) <= ROW_ERROR * np.linalg.norm(expected, axis=1)
    values_agree = np.abs(error).max(axis=1) <= VALUE_ERROR * np.abs(expected).max(axis=1)
    return bool((rows_agree & values_agree).all())


def _read(device: Device, pointer: Pointer, tokens: int, width: int, stride: int, dtype: DTypeLike) -> Floats:
    count, item = min(tokens, CHECKED_TOKENS), np.dtype(dtype).itemsize
    rows = np.empty((count, stride), dtype)
    data = rows.reshape(-1).view(np.uint8)[: ((count - 1) * stride + width) * item]
    device.download(data, pointer + (tokens - count) * stride * item)
    device.mark()()
    return rows[:, :width].astype(np.float32)
