"""Every tile config that autotuning may choose for a GEMM, not only the default."""

from contextlib import closing
from functools import cache, partial

import numpy as np
import pytest

from ninfer_cli.artifact.quant.formats import Q4
from ninfer_cli.ops.cuda.gemm.configs.large_m import LARGE_TILE_M
from ninfer_cli.ops.cuda.gemm.configs.select import M_BUCKETS, GemmOperation
from ninfer_cli.ops.cuda.gemm.configs.small_m import MAX_SMALL_M
from ninfer_cli.ops.cuda.weights import layout as matrices
from tests.emulator import EmulatedDevice
from tests.ops.cuda.support.devices import WatchedDevice, card
from tests.ops.cuda.support.probe import Probe, prompt
from tests.ops.cuda.support.rounding import FP32_SLACK, assert_within, scatter, to_bf16
from tests.ops.cuda.support.weights import bf16_matrix, random_matrix

CARD = card(2, 99, 86)
COLUMNS = 3152
"""K is enough to wrap the pipelines and for split-K, with a quarter of a tile left over."""
ROWS = {"small_n": 7 * 16 - 5, "large_n": 19 * 16 - 5}
"""On `CARD` these are offered the largest configs of their kind, and leave the last block short."""
SIGNS = np.random.default_rng(0).choice([-1, 1], (LARGE_TILE_M, COLUMNS))
"""The embedding. Its rows have a root mean square of 1, so the norm only multiplies them by `FACTOR`."""
FACTOR = to_bf16(np.random.default_rng(1).lognormal(0, 2, COLUMNS))


@cache
def weights(kind):
    return random_matrix(Q4, ROWS[kind], COLUMNS, np.random.default_rng(2))


def candidate_logits(kind, bucket, tokens):
    """For each candidate, the fp32 outputs of the first tokens, which must be right."""
    operation = GemmOperation(matrices.stack([weights(kind)]).shape)
    inputs, decoded = SIGNS[:tokens] * FACTOR.astype(np.float64), weights(kind).decode().astype(np.float64)
    expected, bound = inputs @ decoded.T, FP32_SLACK * np.abs(inputs) @ np.abs(decoded).T
    results = {}
    with closing(WatchedDevice(EmulatedDevice(CARD), CARD, lazy=True)) as device:
        for name, plan in operation.candidates(CARD, bucket).items():
            probe = Probe(device, tokens, dispatch={operation.key: [(bucket, name)]})
            ops = probe.ops
            table, head, norm = ops.matrix(bf16_matrix(SIGNS)), ops.matrix(weights(kind)), ops.norm(FACTOR, 0)
            probe.start(partial(ops.embed, table=table, norm=norm), head)
            (results[name],) = probe.run(prompt(range(tokens)), logits=True)
            assert ops.dispatcher.picked[operation, bucket] is plan
            by_cublas = scatter(inputs**2 @ decoded.T**2) if plan is None else 0
            assert_within(results[name], expected, bound + by_cublas)
    return results


@pytest.mark.slow
@pytest.mark.parametrize("kind", ROWS)
def test_small_m_candidates_are_right_and_give_a_token_the_same_bits(kind):
    widths = {bucket: max(bucket - 3, 1) for bucket in M_BUCKETS if bucket <= MAX_SMALL_M}
    results = {bucket: candidate_logits(kind, bucket, tokens) for bucket, tokens in widths.items()}
    widest, *_ = results[MAX_SMALL_M].values()
    for bucket, candidates in results.items():
        assert len(candidates) > 1
        for name, logits in candidates.items():
            assert logits.tobytes() == widest[: len(logits)].tobytes(), f"{name} for up to {bucket} tokens"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bucket", "tokens"), [(32, 21), (32, 29), (48, 37), (48, 45), (64, 53), (64, 61), (96, 69), (96, 93)]
)
def test_large_m_candidates_are_right(bucket, tokens):
    """Larger buckets take more blocks of the same configs."""
    names = candidate_logits("small_n", bucket, tokens)
    assert any(name.endswith("-s2") for name in names), "none has split-K"


@pytest.mark.slow
def test_volta_gives_a_token_the_same_bits_at_every_position():
    """Its four MMAs take the tokens in different orders."""
    volta, tokens, parameter = card(2, 96, 70), 16, random_matrix(Q4, 24, 208, np.random.default_rng(2))
    with closing(WatchedDevice(EmulatedDevice(volta), volta, lazy=True)) as device:
        probe = Probe(device, tokens)
        ops = probe.ops
        table, head = ops.matrix(bf16_matrix(SIGNS[:tokens, :208])), ops.matrix(parameter)
        probe.start(partial(ops.embed, table=table, norm=ops.norm(FACTOR[:208], 0)), head)
        (first,), (rolled,) = (probe.run(prompt(np.roll(range(tokens), by)), logits=True) for by in (0, 7))
    inputs, decoded = SIGNS[:tokens, :208] * FACTOR[:208].astype(np.float64), parameter.decode()
    assert_within(first, inputs @ decoded.T, FP32_SLACK * np.abs(inputs) @ np.abs(decoded).T)
    assert np.roll(first, 7, axis=0).tobytes() == rolled.tobytes()
