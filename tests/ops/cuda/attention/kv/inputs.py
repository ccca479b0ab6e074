"""Random queries, keys and values."""

import numpy as np

from tests.ops.cuda.attention.kv import int8_format
from tests.ops.cuda.support.rounding import to_bf16


def random_inputs(heads, lengths, sharpness=1):
    """Values differ in size from group to group, so that a wrong scale shows."""
    random, sizes = np.random.default_rng(1), list(zip(heads.widths, (sharpness, 1, 1, 3), strict=False))
    inputs = [[random.normal(0, size, (length, width)) for width, size in sizes] for length in lengths]
    for _, _, value, *_ in inputs:
        groups = value.reshape(-1, int8_format.GROUP)
        groups *= random.uniform(0.3, 3, (len(groups), 1))
    return [[to_bf16(rows) for rows in own] for own in inputs]
