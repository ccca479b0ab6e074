"""Prompt logprobs and pooled hidden states, as the scheduler reads them in chunks and batches."""

import numpy as np
import pytest

from ninfer_cli.engine.spec.config import Speculation
from ninfer_cli.ops.batch import NOT_FINITE, Sampling
from ninfer_cli.ops.readout import Readout
from tests.golden.models import TOKEN_IDS, UNUSED_TOKEN, VOCABULARY, seeded_artifact
from tests.support.backends import EMULATOR, GPU, REFERENCE, finish, rms
from tests.support.scores import log_softmax

SIZE = VOCABULARY - 3
"""The last ids are not the tokenizer's."""
IDS = [int(token) % SIZE for token in TOKEN_IDS]
MEDDLING = Sampling(0.3, 2, biases=((5, 9.0),), repetition_penalty=2, top_logprobs=1)
BACKENDS = [REFERENCE, pytest.param(EMULATOR, marks=pytest.mark.slow), pytest.param(GPU, marks=pytest.mark.gpu)]

on_every_backend = pytest.mark.parametrize("kind", BACKENDS, ids=lambda kind: kind.name)


def scoring(ids, top=3):
    return Readout(range(len(ids) - 1), top)


@on_every_backend
def test_logprobs_are_the_models_own_whatever_shares_the_pass(kind):
    artifact, prompts = seeded_artifact("qwen35", drafters=["mtp"]), [IDS[:21], IDS[30:35], IDS[40:41]]
    with kind.runtime(artifact, SIZE, slots=4, prefill_chunk=16, speculation=Speculation("mtp", 2)) as runtime:
        plain = runtime.add(IDS[50:53], Sampling(), 3)
        sequences = [runtime.add(ids, MEDDLING, 2, readout=scoring(ids)) for ids in prompts]
        finish(runtime, plain, *sequences)
        for sequence in (plain, *sequences):
            runtime.release(sequence)
        kind.assert_greedy(plain.tokens[3:], runtime.logits(plain.tokens[:-1])[2:, :SIZE])
        expected = [log_softmax(runtime.logits(ids)[:-1, :SIZE]) for ids in prompts]
    limit = 1e-4 if kind.fp32 else 0.25
    for ids, sequence, logs in zip(prompts, sequences, expected, strict=True):
        for got, row, target in zip(sequence.readout_result.logprobs, logs, ids[1:], strict=True):
            assert got.log_probability == pytest.approx(row[target], abs=limit)
            assert np.sum(row > row[target] + 2 * limit) < got.rank <= np.sum(row >= row[target] - 2 * limit)
            best, values = zip(*got.best, strict=True)
            assert list(values) == pytest.approx(np.sort(row)[:-4:-1], abs=limit)
            assert list(values) == pytest.approx(row[list(best)], abs=limit)


@on_every_backend
def test_pooled_states_give_the_sum_of_their_logits(kind):
    artifact, ids, pooled = seeded_artifact("llama"), IDS[:21], [range(20, 21), range(21), range(1)]
    with kind.runtime(artifact, slots=3, prefill_chunk=16) as runtime:
        readouts = [Readout(range(2), 0, rows) for rows in pooled]
        sequences = [runtime.add(ids, Sampling(), 1, readout=readout) for readout in readouts]
        finish(runtime, *sequences)
    with REFERENCE.runtime(artifact) as runtime:
        logits, head = runtime.logits(ids), runtime.backend._model.head[0].values
        for sequence, rows in zip(sequences, pooled, strict=True):
            assert len(sequence.readout_result.logprobs) == 2
            mean = head @ sequence.readout_result.hidden_sum / len(rows)
            assert rms(mean - logits[rows].mean(0)) <= (1e-4 if kind.fp32 else 0.12)


def test_a_cached_or_preempted_prompt_is_still_scored_once_and_whole():
    ids = IDS[:60]
    with REFERENCE.runtime(seeded_artifact("llama"), slots=2, max_context=192, kv_capacity=192) as runtime:
        cached = runtime.add(ids, Sampling(), 1)
        finish(runtime, cached)
        runtime.release(cached)
        sequences = [runtime.add(ids, Sampling(), 10, readout=scoring(ids)) for _ in range(2)]
        for sequence in sequences:
            finish(runtime, sequence)
            runtime.release(sequence)
        assert runtime.occupancy().preemptions
    first, second = ([each.log_probability for each in sequence.readout_result.logprobs] for sequence in sequences)
    assert len(first) == len(ids) - 1
    assert second == pytest.approx(first, abs=1e-4)


@on_every_backend
def test_a_nan_fails_the_sequence(kind):
    ids = [5, UNUSED_TOKEN, 6]
    with kind.runtime(seeded_artifact("qwen35", poisoned=True)) as runtime:
        sequence = runtime.add(ids, Sampling(), 1, readout=scoring(ids))
        assert finish(runtime, sequence) == [[NOT_FINITE]]
    assert np.isnan(sequence.readout_result.logprobs[-1].log_probability)
