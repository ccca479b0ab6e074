"""The INT8 GEMM of prefill, in NumPy."""

import numpy as np

from tests.ops.cuda.support.hadamard import hadamard
from tests.ops.cuda.support.rounding import to_bf16

BLOCK = 64
FLOOR = 0.125


def smoothing_factors(sample):
    squares = sample.astype(np.float64) ** 2
    return to_bf16(((squares / squares.mean(axis=1, keepdims=True)).mean(axis=0) + FLOOR) ** 0.25)


def rounded(rows):
    """Rotates each block of columns, and rounds to 127 steps of each row's largest value."""
    rotation = (hadamard()[:BLOCK, :BLOCK] * (len(hadamard()) / BLOCK) ** 0.5).astype(np.float32)
    rows = np.pad(rows, [(0, 0), (0, -rows.shape[1] % BLOCK)])
    rows = (rows.reshape(-1, BLOCK) @ rotation).reshape(rows.shape)
    steps = np.abs(rows).max(axis=1, keepdims=True) / 127
    return np.rint(rows / steps) * steps


def int8_product(inputs, weights, factors):
    return rounded(inputs / factors) @ rounded(weights * factors).T
