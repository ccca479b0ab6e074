"""The scorer of each backend, against float64 arithmetic on logits."""

import os

import numpy as np
import pytest

from ninfer_cli.artifact.synthetic import synthetic_artifact
from ninfer_cli.base.errors import NinferError
from ninfer_cli.engine.scoring import Passage, score_passages
from ninfer_cli.ops.batch import Sampling
from ninfer_cli.ops.reference import ReferenceBackend
from ninfer_cli.text.tokens.tokenizer import Tokenizer
from tests.golden.models import TOKEN_IDS, UNUSED_TOKEN, golden, seeded_artifact
from tests.support.backends import BF16_RMS_ERROR, BF16_TIE, FP32_MAX_ERROR, GPU, REFERENCE, finish, rms
from tests.support.random_models import random_artifact
from tests.support.scores import divergences, target_scores
from tests.support.shapes import NARROW_27B

PUBLIC = 125
"""Below the vocabulary, and not a whole number of vectors."""
IDS = [token % PUBLIC for token in TOKEN_IDS]
LONG_WINDOW = 12_544


def assert_scores(backend, actual, expected):
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= (FP32_MAX_ERROR if backend.fp32 else BF16_TIE)
    assert rms(actual - expected) <= BF16_RMS_ERROR


def narrow_slices(runtime, rows):
    """A tiny model has room for a whole pass's logits."""
    if isinstance(runtime.backend, ReferenceBackend):
        runtime.backend.score_rows = rows
    else:
        runtime.backend.head.scorer.slice_rows = rows


def test_scores_are_those_of_transformers(backend):
    with backend.runtime(seeded_artifact("qwen35")) as runtime:
        [scores] = score_passages(runtime, [Passage(TOKEN_IDS)])
    assert_scores(backend, scores.log_probabilities, target_scores(golden("qwen35")["logits"], TOKEN_IDS))
    assert scores.divergences.size == 0


def test_each_passage_starts_afresh_and_is_scored_from_its_first_target(backend):
    """Targets begin before, on and after the edge of a pass, and one pass has none."""
    passages = [Passage(IDS[:20], 8), Passage(IDS[5:22], 9), Passage(IDS[:2]), Passage(IDS[30:48], 17)]
    with backend.runtime(seeded_artifact("qwen35"), PUBLIC, prefill_chunk=8) as runtime:
        narrow_slices(runtime, 3)
        for passage, scores in zip(passages, list(score_passages(runtime, passages)), strict=True):
            # The same passes give the same logits, so only the scorer's own arithmetic differs.
            expected = target_scores(runtime.logits(passage.token_ids[:-1])[:, :PUBLIC], passage.token_ids)
            assert_scores(REFERENCE, scores.log_probabilities, expected[passage.first_target - 1 :])


def test_a_baseline_gives_divergences_and_agreement(backend):
    ids = IDS[:25]
    with (
        backend.runtime(seeded_artifact("qwen35"), PUBLIC, prefill_chunk=8) as runtime,
        backend.runtime(seeded_artifact("qwen35", rms_norm_eps=0.05), PUBLIC, prefill_chunk=16) as baseline,
    ):
        narrow_slices(baseline, 3)
        [scores] = score_passages(runtime, [Passage(ids, 11)], baseline)
        baseline.prefill_chunk = runtime.prefill_chunk
        own, theirs = (each.logits(ids[:-1])[10:, :PUBLIC] for each in (runtime, baseline))
    assert_scores(REFERENCE, scores.log_probabilities, target_scores(own, ids[10:]))
    assert_scores(REFERENCE, scores.baseline_log_probabilities, target_scores(theirs, ids[10:]))
    assert_scores(REFERENCE, scores.divergences, divergences(theirs, own))
    assert np.abs(divergences(theirs, own) - divergences(own, theirs)).max() > 10 * FP32_MAX_ERROR
    assert scores.same_best.tolist() == (own.argmax(-1) == theirs.argmax(-1)).tolist()
    assert 0 < scores.same_best.mean() < 1


def test_a_nan_is_an_error_that_says_whose(backend):
    poisoned = Passage([*IDS[:3], UNUSED_TOKEN, *IDS[:4]])
    with (
        backend.runtime(seeded_artifact("qwen35", poisoned=True), PUBLIC, prefill_chunk=8) as broken,
        backend.runtime(seeded_artifact("qwen35"), PUBLIC, prefill_chunk=8) as sound,
    ):
        with pytest.raises(NinferError, match="the model's logits hold a NaN"):
            list(score_passages(broken, [poisoned]))
        with pytest.raises(NinferError, match="the baseline's logits hold a NaN"):
            list(score_passages(sound, [poisoned], broken))


def test_the_next_passage_is_queued_before_the_last_is_read(monkeypatch):
    events, score = [], ReferenceBackend.score

    def watched(backend, span, targets, baseline):
        events.append("queue")
        result = score(backend, span, targets, baseline)
        return lambda: events.append("read") or result()

    monkeypatch.setattr(ReferenceBackend, "score", watched)
    with REFERENCE.runtime(seeded_artifact("llama")) as runtime:
        list(score_passages(runtime, [Passage(IDS[:5])] * 3))
    assert events == ["queue", "queue", "read", "queue", "read", "read"]


def test_bad_passages_are_refused_and_leave_the_runtime_usable():
    with REFERENCE.runtime(seeded_artifact("llama"), PUBLIC, max_context=64) as runtime:
        for passage, complaint in (
            (Passage([1]), "nothing to score"),
            (Passage([1, 2], 0), "nothing to score"),
            (Passage([1, PUBLIC]), "outside the tokenizer's vocabulary"),
            (Passage(IDS), "more than the context"),
        ):
            with pytest.raises(NinferError, match=complaint):
                list(score_passages(runtime, [Passage(IDS[:4]), passage]))
        assert len(*finish(runtime, runtime.add(IDS[:60], Sampling(), 2))) == 2


@pytest.mark.gpu
def test_a_long_window_over_the_real_vocabulary():
    """Its logits would be past 32-bit offsets, and 12 GB."""
    slow = os.environ.get("NINFER_TIER") == "70"  # A newer card takes minutes over the real widths with Volta's mma.
    artifact = random_artifact(NARROW_27B) if slow else synthetic_artifact("qwen38-27b", layers=4)
    public = Tokenizer(artifact.resource).tokenizer_size
    ids = np.random.default_rng(0).integers(public, size=LONG_WINDOW).tolist()
    with (
        GPU.runtime(artifact, public, max_context=LONG_WINDOW) as runtime,
        GPU.runtime(artifact, public, max_context=LONG_WINDOW) as twin,
    ):
        [scores] = score_passages(runtime, [Passage(ids)])
        [compared] = score_passages(runtime, [Passage(ids)], twin)
        tail = LONG_WINDOW // runtime.prefill_chunk * runtime.prefill_chunk
        with runtime.borrow(ids[:-1]) as span:
            for start in range(0, tail, runtime.prefill_chunk):
                runtime.backend.submit([span(start, start + runtime.prefill_chunk)])()
            logits = runtime.backend.logits([span(tail, LONG_WINDOW - 1)])[:, :public]
    assert scores.log_probabilities.shape == (LONG_WINDOW - 1,)
    assert np.isfinite(scores.log_probabilities).all()
    expected = target_scores(logits, ids[tail:])
    assert_scores(GPU, scores.log_probabilities[tail:], expected)
    assert np.array_equal(compared.log_probabilities, scores.log_probabilities)
    assert np.abs(compared.divergences).max() <= 1e-6
    assert compared.same_best.all()
