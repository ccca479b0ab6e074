"""Error bounds that follow from the formats of the numbers."""

import numpy as np
from ml_dtypes import bfloat16

BF16_UNIT = 2.0**-8
"""The largest relative error of rounding to bf16."""
FP32_SLACK = 2.0**-18
"""For a few dozen fp32 operations, approximate exponentials and roots among them."""
DEVIATIONS = 6


def to_bf16(values):
    return np.asarray(values, np.float32).astype(bfloat16).astype(np.float32)


def scatter(squares):
    """The most that a sum moves when each term is rounded to bf16, given the sum of the terms' squares.

    Each error is uniform within `BF16_UNIT` of its term at worst, so the bound fails less than once in 10**7 sums.
    """
    return DEVIATIONS * BF16_UNIT * np.sqrt(squares / 3)


def assert_within(actual, expected, bound):
    """Element by element. A NaN fails."""
    assert actual.shape == expected.shape, f"{actual.shape} is not {expected.shape}"
    error, bound = np.abs(actual - expected), np.broadcast_to(bound, expected.shape)
    wrong = ~(error <= bound)
    if wrong.any():
        with np.errstate(all="ignore"):
            worst = np.unravel_index(np.argmax(np.where(wrong, error / bound, 0)), wrong.shape)
        raise AssertionError(
            f"{wrong.sum()} of {wrong.size} values are off, in rows {np.unique(np.nonzero(wrong)[0])[:20]}; at "
            f"{tuple(map(int, worst))}, {actual[worst]} is not within {bound[worst]:.3g} of {expected[worst]}"
        )
