"""Resumed and preempted sequences on real backends, against runs that were never interrupted."""

import numpy as np
import pytest

from ninfer_cli.ops.batch import Sampling, Span
from tests.engine.judging import GREEDY, logits_before
from tests.golden.models import CONFIGS, TOKEN_IDS, seeded_artifact
from tests.support.backends import finish

CACHE = {"prefix_cache": True, "host_cache_mib": 8}


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("kv_capacity", [128, 8192], ids=["through the host", "on the device"])
def test_a_resumed_turn_agrees_with_a_cold_run(backend, name, kv_capacity):
    artifact, prompts = seeded_artifact(name), [TOKEN_IDS[:72], TOKEN_IDS[5:75], TOKEN_IDS[:70] + TOKEN_IDS[9:12]]
    with backend.runtime(artifact, max_context=128, kv_capacity=kv_capacity, **CACHE) as runtime:
        for prompt in prompts:
            sequence = runtime.add(prompt, GREEDY, 3, breakpoints=[70])
            [answer] = finish(runtime, sequence)
            runtime.release(sequence)
        assert (runtime.occupancy().host_pages_cached > 0) == (kv_capacity == 128)
    assert sequence.reused == 70
    backend.assert_greedy(answer, logits_before(artifact, prompt, answer))


def test_pages_and_state_come_back_from_the_host_bit_for_bit(backend):
    with backend.runtime(seeded_artifact("qwen35"), kv_capacity=8192, slots=2, **CACHE) as runtime:
        ops, host = runtime.backend, runtime.kv_pages
        count = -(-runtime.plan.state // (2 * runtime.plan.page))
        snapshot = [page + host * (page % 2) for page in range(10, 10 + count)]
        ops.logits([Span(TOKEN_IDS[:67], 0, 1, np.array([3, 0], np.int32))])
        ops.save_state(1, snapshot)
        ops.copy_pages([3, 0], [host + 2, host])
        expected = ops.logits([Span(TOKEN_IDS[67:70], 67, 1, np.array([3, 0], np.int32))])
        ops.load_state(0, snapshot)
        ops.copy_pages([host + 2, host], [1, 7])
        actual = ops.logits([Span(TOKEN_IDS[67:70], 67, 0, np.array([1, 7], np.int32))])
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(actual, expected)


def test_a_preempted_sequence_keeps_its_penalties(backend):
    public, never_twice = 12, Sampling(presence_penalty=1000)
    with backend.runtime(seeded_artifact("qwen35"), public, max_context=128, kv_capacity=192, slots=2) as runtime:
        old, young = (runtime.add(TOKEN_IDS[start : start + 60], never_twice, public) for start in (0, 9))
        finish(runtime, old)
        runtime.release(old)
        finish(runtime, young)
        assert runtime.occupancy().preemptions == 1
    assert sorted(young.tokens[60:]) == list(range(public))
