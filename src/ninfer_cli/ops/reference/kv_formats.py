"""What each KV format does to the numbers that it holds. The formats are NInfer's.

A coding encodes [..., head_size] and decodes it again. Scales saturate, and a group that holds a NaN or an infinity
becomes all NaN.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, wraps
from itertools import combinations, product

import numpy as np
from ml_dtypes import float4_e2m1fn, float8_e4m3fn
from numpy.typing import DTypeLike, NDArray

from ninfer_cli.ops.protocol import Floats
from ninfer_cli.ops.reference.functions import MAX_HALF

MAX_E4M3 = 448
MAX_E2M1 = 6
LLOYD_LEVELS = np.array([6, 18, 31, 44, 58, 75, 96, 127], np.float32)
LLOYD_THRESHOLDS = np.array([0.25825, 0.52245, 0.79960, 1.09930, 1.43715, 1.84355, 2.40080], np.float32)
E8_BLOCK = 8
E8_SHORTEST = 0.08

Coding = Callable[[Floats], Floats]


def _in_groups(size: int | None) -> Callable[[Coding], Coding]:
    """Lets a function of finite [groups, size] take heads. None makes each head one group."""

    def decorate(function: Coding) -> Coding:
        @wraps(function)
        def coding(heads: Floats) -> Floats:
            groups = heads.reshape(-1, size or heads.shape[-1])
            finite = np.isfinite(groups).all(axis=-1, keepdims=True)
            with np.errstate(over="ignore", divide="ignore"):
                decoded = function(np.where(finite, groups, 0))
            return np.where(finite, decoded, np.nan).astype(np.float32).reshape(heads.shape)

        return coding

    return decorate


@_in_groups(64)
def int8(groups: Floats) -> Floats:
    return _integers(groups, 127)


@_in_groups(32)
def int4(groups: Floats) -> Floats:
    return _integers(groups, 7)


@_in_groups(None)
def fp8(groups: Floats) -> Floats:
    scales = _rounded(_largest(groups) / MAX_E4M3, np.float16, 2.0**-24, MAX_HALF)
    return _rounded(groups / scales, float8_e4m3fn, -MAX_E4M3, MAX_E4M3) * scales


@_in_groups(16)
def fp4(groups: Floats) -> Floats:
    scales = _rounded(_largest(groups) / MAX_E2M1, float8_e4m3fn, 2.0**-9, MAX_E4M3)
    return _rounded(groups / scales, float4_e2m1fn, -MAX_E2M1, MAX_E2M1) * scales


@_in_groups(64)
def lloyd(groups: Floats) -> Floats:
    rms = np.sqrt(np.mean(groups * groups, axis=-1, keepdims=True))
    levels = LLOYD_LEVELS[(np.abs(groups)[..., None] >= rms[..., None] * LLOYD_THRESHOLDS).sum(axis=-1)]
    codes: Floats = np.where(groups < 0, -levels, levels)
    fitted = np.sum(groups * codes, axis=-1, keepdims=True) / np.sum(codes * codes, axis=-1, keepdims=True)
    return codes * _rounded(fitted, np.float16, 0, MAX_HALF)


@_in_groups(64)
def e8_root(groups: Floats) -> Floats:
    """The search is in float64, where a root's two non-zero values leave equal remainders. The first is nudged."""
    scales = _rounded(_largest(groups) / 7, np.float16, 0, MAX_HALF)[..., None]
    blocks = groups.astype(np.float64).reshape(len(groups), -1, E8_BLOCK)
    roots = _e8_roots()[np.argmax(blocks @ _e8_roots().T, axis=-1)]
    left = blocks - roots * np.sum(blocks * roots, axis=-1, keepdims=True) / 2
    nudges = (np.arange(E8_BLOCK) == np.argmax(np.abs(left), axis=-1, keepdims=True)) * np.where(left < 0, -1, 1)
    ratios = np.sqrt(np.mean(blocks * blocks, axis=-1, keepdims=True)) / np.where(scales > 0, scales, 1)
    lengths = np.clip(np.rint(3 * np.log2(ratios) + 8), 1, 15)
    codes = np.rint((4 * roots + nudges) * 2 ** ((lengths - 8) / 3) / 2) * (ratios >= E8_SHORTEST)
    decoded: Floats = (codes * scales).reshape(groups.shape)
    return decoded


def _largest(groups: Floats) -> Floats:
    largest: Floats = np.abs(groups).max(axis=-1, keepdims=True)
    return largest


def _rounded(values: NDArray[np.floating], kind: DTypeLike, least: float, most: float) -> Floats:
    return np.asarray(np.clip(values, least, most).astype(kind), np.float32)


def _integers(groups: Floats, limit: int) -> Floats:
    scales = _rounded(_largest(groups) / limit, np.float16, 0, MAX_HALF)
    codes = np.rint(np.divide(groups, scales, out=np.zeros_like(groups), where=scales > 0))
    decoded: Floats = np.clip(codes, -limit, limit) * scales
    return decoded


@cache
def _e8_roots() -> Floats:
    axes = np.eye(E8_BLOCK)
    sparse = [a * i + b * j for i, j in combinations(axes, 2) for a, b in product((-1, 1), repeat=2)]
    dense = [signs for signs in product((0.5, -0.5), repeat=E8_BLOCK) if signs.count(-0.5) % 2 == 0]
    return np.array([*sparse, *dense], np.float32)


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

    stored_keys: Coding
    stored_values: Coding
    transform: Coding = hadamard
    """An orthogonal transform of queries and keys alike, which leaves scores as they are."""
    transform_values: Coding = _unchanged
    """A transform of values and outputs, which is its own inverse."""


KV_FORMATS = {
    "bf16": KvFormat(_unchanged, _unchanged, transform=_unchanged),
    "int8": KvFormat(int8, int8),
    "fp8": KvFormat(fp8, fp8),
    "rk8v4": KvFormat(int8, int4),
    "rk4v4": KvFormat(lloyd, int4),
    "rk2v4-e8": KvFormat(e8_root, int4),
    "nvfp4": KvFormat(fp4, fp4, transform_values=hadamard),
    "k8v4": KvFormat(fp8, fp4, transform_values=hadamard),
}
"""The reference leaves "bf16" in fp32."""
