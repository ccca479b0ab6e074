"""Error bounds that follow from the formats of the numbers."""

import numpy as np
from ml_dtypes import bfloat16

BF16_UNIT = 2.0**-8
"""The largest relative error of rounding to bf16."""
FP32_SLACK = 2.0**-18
"""For a few dozen fp32 operations, approximate exponentials and roots among them."""
FP16_LARGEST = 65504
FP16_UNDERFLOW = 2.0**-25
"""The largest error of rounding to fp16 below its normal range, however small the value."""
DEVIATIONS = 6


def to_bf16(values):
    return np.asarray(values, np.float32).astype(bfloat16).astype(np.float32)


def as_weights(values, card):
    """What a card holds of unquantised weights: bf16, or the nearest fp16 to that, saturating."""
    rounded = to_bf16(values)
    if card.has_bf16:
        return rounded
    return np.clip(rounded, -FP16_LARGEST, FP16_LARGEST).astype(np.float16).astype(np.float32)


def as_library_weights(values, card):
    """What cuBLAS is given: bf16, or else fp16 after a power of two has put each row's largest value under 2**15."""
    if card.has_bf16:
        return to_bf16(values)
    _, exponents = np.frexp(np.maximum(np.abs(values).max(axis=1, keepdims=True), 2.0**-100))
    return np.ldexp(np.ldexp(values, 15 - exponents).astype(np.float16).astype(np.float32), exponents - 15)


def underflow(squares):
    """Like `scatter`, when each term's coefficient is off by `FP16_UNDERFLOW`. `squares` is of what they multiply."""
    return DEVIATIONS * FP16_UNDERFLOW * np.sqrt(squares / 3)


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
