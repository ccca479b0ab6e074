"""What each KV format does to the numbers that it holds. The formats are NInfer's."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from ninfer_cli.ops.protocol import Floats
from ninfer_cli.ops.reference import kv_codings


def hadamard(heads: Floats) -> Floats:
    """The Hadamard transform spreads an outlier over the head, so that it does not set one group's scale alone."""
    return heads @ _hadamard_matrix(heads.shape[-1])


@cache
def _hadamard_matrix(size: int) -> Floats:
    matrix = np.ones((1, 1), np.float32)
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix / np.float32(math.sqrt(size))


def _unchanged(heads: Floats) -> Floats:
    return heads


@dataclass(frozen=True)
class KvFormat:
    """Each function takes and returns [..., head_size]."""

    stored_keys: Callable[[Floats], Floats]
    stored_values: Callable[[Floats], Floats]
    transform: Callable[[Floats], Floats] = hadamard
    """An orthogonal transform of queries and keys alike, which leaves scores as they are."""
    transform_values: Callable[[Floats], Floats] = _unchanged
    """A transform of values and outputs, which is its own inverse."""


KV_FORMATS = {
    "bf16": KvFormat(_unchanged, _unchanged, transform=_unchanged),
    "int8": KvFormat(kv_codings.int8, kv_codings.int8),
    "fp8": KvFormat(kv_codings.fp8, kv_codings.fp8),
    "rk8v4": KvFormat(kv_codings.int8, kv_codings.int4),
    "rk4v4": KvFormat(kv_codings.lloyd, kv_codings.int4),
    "rk2v4-e8": KvFormat(kv_codings.e8_root, kv_codings.int4),
    "nvfp4": KvFormat(kv_codings.fp4, kv_codings.fp4, transform_values=hadamard),
    "k8v4": KvFormat(kv_codings.fp8, kv_codings.fp4, transform_values=hadamard),
}
"""The reference leaves "bf16" in fp32."""
