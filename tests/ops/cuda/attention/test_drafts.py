"""A token's attention has the same bits alone and among drafts."""

import numpy as np
import pytest

from tests.ops.cuda.attention.heads import LLAMA, QWEN
from tests.ops.cuda.attention.kv.inputs import random_inputs
from tests.ops.cuda.attention.kv.layers import start_layer
from tests.ops.cuda.support.sequences import alone, run_passes

PROMPT = 250
ROUNDS = (3, 8, 16)
"""The second crosses the edge of a tile."""


@pytest.mark.parametrize(
    ("kv_dtype", "heads", "sm_count", "shared_kib"),
    [
        ("bf16", LLAMA, 4, 99),
        pytest.param("rk4v4", QWEN, 1, 99, marks=pytest.mark.slow),
        pytest.param("int8", QWEN, 8, 227, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_rounds_give_the_bits_of_single_steps(hardware, kv_dtype, heads, sm_count, shared_kib):
    """Scores are so sharp that some rows raise their exponent in tiles where their neighbours do not."""
    sharpness, in_rounds, in_steps = 8, alone(PROMPT, *ROUNDS), alone(PROMPT, *[1] * sum(ROUNDS))
    inputs = random_inputs(heads, [PROMPT + sum(ROUNDS)], sharpness)
    device = hardware.open(sm_count, shared_kib)
    probe, _, pages = start_layer(device, heads, heads.attention(sharpness), in_rounds, kv_dtype)
    (verified,), (stepped,) = (run_passes(probe, passes, inputs, pages) for passes in (in_rounds, in_steps))
    assert np.isfinite(verified).all()
    np.testing.assert_array_equal(verified, stepped)
