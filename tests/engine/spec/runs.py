"""Runs prompts with and without drafts, and compares them."""

import numpy as np

from ninfer_cli.ops.batch import Sampling
from tests.golden.models import TOKEN_IDS
from tests.support.backends import FP32_MAX_ERROR, finish

PENALTIES = {"presence_penalty": 1.5, "frequency_penalty": 0.5, "repetition_penalty": 1.3, "repeat_last_n": 3}
SEEDED = Sampling(1.5, top_k=40, top_p=0.98, seed=7, top_logprobs=5, **PENALTIES)
PROMPT = TOKEN_IDS[:62]
"""The first round crosses into the second page."""


def run(runtime, sampling, limit, copies=None, prompt=PROMPT):
    sequence = runtime.add(prompt, sampling, limit, breakpoints=[len(prompt) - 1])
    sequence.ngram = copies
    finish(runtime, sequence)
    runtime.release(sequence)
    return sequence


def assert_same(backend, actual, expected):
    """The odds show any difference of state. NumPy's products alone round differently at each width."""
    assert actual.tokens == expected.tokens
    actual_logs, expected_logs = (
        [[logprobs.log_probability, *(log for _, log in logprobs.best)] for logprobs in each.logprobs]
        for each in (actual, expected)
    )
    assert len(actual_logs) == actual.limit
    np.testing.assert_allclose(actual_logs, expected_logs, rtol=0, atol=FP32_MAX_ERROR * backend.fp32)
