"""The Hadamard transform in float64."""

from functools import cache

import numpy as np

BLOCK = 1024


@cache
def hadamard():
    return np.array([[(-1) ** (i & j).bit_count() for j in range(BLOCK)] for i in range(BLOCK)]) / 32


def had(rows):
    return (rows.astype(np.float64).reshape(-1, BLOCK) @ hadamard()).reshape(rows.shape)
