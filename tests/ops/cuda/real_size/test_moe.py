"""The 35B-A3B's experts at their real widths, against transformers in fp32 on the same weights.

The 8th and 9th of 256 scores are so close that rounding gives many tokens another expert in some layer. Later tokens
feel that too. So the median of the rows whose own routing is clear in every layer is held to the dense model's limit,
and all rows to what such swaps can do.
"""

import numpy as np
import pytest

from ninfer_cli.artifact.synthetic import synthetic_artifact
from tests.ops.cuda.real_size.tolerances import MAX_GREEDY_SHORTFALL, MAX_RMS_ERROR
from tests.support.backends import GPU, rms
from tests.support.long_runs import LongRun

pytestmark = pytest.mark.gpu

PROMPT_TOKENS = 2000
SCORED_PROMPT_TOKENS = 300
DECODE_STEPS = 96
CLEAR_MARGIN = 0.025
"""Scores deviate by about 1, and rounding moves them by about 0.01."""
MIN_CLEAR_ROWS = 5
SWAPPED_RMS_ERROR = 0.07
OUTLYING_ERROR = 0.15
WORST_ERROR = 0.3
"""These three are shares of the logits' standard deviation. Rounding to bf16 gives an RMS of 0.045 and a
worst row of 0.15; leaving out the 8th expert gives 0.11 in every row."""
OUTLYING_SHARE = 0.05


def test_prefill_and_decode_agree_with_transformers():
    torch = pytest.importorskip("torch")
    compare(GPU, synthetic_artifact("qwen36-35b-a3b", layers=4), "cuda")
    torch.cuda.empty_cache()


def compare(backend, artifact, device):
    from tests.support.transformers_oracle import Oracle

    run = LongRun.of(backend, artifact, PROMPT_TOKENS, SCORED_PROMPT_TOKENS, DECODE_STEPS)
    oracle = Oracle(artifact, device)
    errors, shortfall = run.against(oracle)
    clear = oracle.margins().min(axis=0)[-len(errors) :] >= CLEAR_MARGIN
    stages = {"prefill": slice(SCORED_PROMPT_TOKENS), "decode": slice(SCORED_PROMPT_TOKENS, None)}
    for stage, rows in stages.items():
        print(
            f"{stage}, as shares of the logits' deviation: RMS error {rms(errors[rows][clear[rows]]):.2%} in the "
            f"{clear[rows].sum()} rows with clear routing and {rms(errors[rows]):.2%} in all; the median row has "
            f"{np.median(errors[rows]):.2%} and the worst {errors[rows].max():.2%}"
        )
    print(f"{np.sum(shortfall == 0)} of {DECODE_STEPS} greedy tokens are the same")
    for rows in stages.values():
        assert clear[rows].sum() >= MIN_CLEAR_ROWS
        assert np.median(errors[rows][clear[rows]]) <= MAX_RMS_ERROR
        assert rms(errors[rows]) <= SWAPPED_RMS_ERROR
        assert np.mean(errors[rows] > OUTLYING_ERROR) <= OUTLYING_SHARE
    assert errors.max() <= WORST_ERROR
    assert np.mean(shortfall > MAX_GREEDY_SHORTFALL) <= OUTLYING_SHARE
