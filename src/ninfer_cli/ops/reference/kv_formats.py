"""What each KV format does to the numbers that it holds. The formats are NInfer's."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from ninfer_cli.ops.protocol import Floats

INT8_GROUP = 64
INT8_LIMIT = np.float32(127)
LARGEST_SCALE = np.float32(np.finfo(np.float16).max)


@dataclass(frozen=True)
class KvFormat:
    """Each function takes and returns [..., head_size]."""

    transform: Callable[[Floats], Floats]
    """Orthogonal, and applied to queries and keys alike, so it leaves scores as they are."""
    stored_keys: Callable[[Floats], Floats]
    stored_values: Callable[[Floats], Floats]


def hadamard(heads: Floats) -> Floats:
    """Spreads an outlier over the whole head, so that it does not set one group's scale alone."""
    return heads @ _hadamard_matrix(heads.shape[-1])


def through_int8(heads: Floats) -> Floats:
    """Encode and decode. A group that holds a NaN or an infinity becomes all NaN, and huge values saturate."""
    groups = heads.reshape(*heads.shape[:-1], -1, INT8_GROUP)
    largest = np.abs(groups).max(axis=-1, keepdims=True)
    scales = np.where(np.isfinite(largest), np.minimum(largest / INT8_LIMIT, LARGEST_SCALE), np.nan)
    scales = scales.astype(np.float16).astype(np.float32)
    codes = np.rint(np.divide(groups, scales, out=np.zeros_like(groups), where=scales > 0))
    decoded: Floats = np.clip(codes, -INT8_LIMIT, INT8_LIMIT) * scales
    return decoded.reshape(heads.shape)


@cache
def _hadamard_matrix(size: int) -> Floats:
    matrix = np.ones((1, 1), np.float32)
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix / np.float32(math.sqrt(size))


def _unchanged(heads: Floats) -> Floats:
    return heads


KV_FORMATS = {
    "bf16": KvFormat(_unchanged, _unchanged, _unchanged),
    "int8": KvFormat(hadamard, through_int8, through_int8),
}
"""The reference leaves "bf16" in fp32."""
