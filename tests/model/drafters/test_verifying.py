"""A verifying pass draws what plain decoding would, and with drawn drafts from the same distribution."""

from functools import cache

import numpy as np
import pytest

from ninfer_cli.ops.batch import LAST_SAMPLED, NOT_FINITE, Sampling, drafted
from ninfer_cli.ops.reference import sampling as reference_sampling
from tests.golden.models import TOKEN_IDS, UNUSED_TOKEN, VOCABULARY, seeded_artifact
from tests.model.drafters.drafting import on_every_backend, started
from tests.model.drafters.formulas import Formulas, gumbel, softmax, uniform
from tests.support.backends import GPU, REFERENCE

PROMPT = TOKEN_IDS[:2]
TEMPERATURE = 4.0
SLOTS = 16
CHI_SQUARED_LIMIT = 24.3
"""For eight classes, exceeded by chance once in a thousand times."""


def test_draws_logprobs_and_state_are_those_of_plain_decoding():
    """Penalties count the drafts before. Slot n has draft n spoiled, and the last may use only two of its four."""
    sampling = Sampling(temperature=1, top_k=5, presence_penalty=1, frequency_penalty=0.5, seed=3, top_logprobs=2)
    with started(REFERENCE, seeded_artifact("qwen35"), None, slots=7) as harness:
        backend, tokens, logprobs = harness.backend, [], []
        for slot in range(7):
            backend.open_slot(slot, sampling)
            (anchor,) = backend.submit([harness.span(PROMPT, 0, slot, sample=True)])()
        for start in range(2, 8):
            tokens += backend.submit([harness.span([LAST_SAMPLED], start, 6, sample=True)])()
            logprobs += backend.logprobs()()

        accepted = [0, 1, 2, 3, 4, 2]
        spoiled = [[token ^ (index == slot) for index, token in enumerate(tokens[:4])] for slot in range(6)]
        batch = [harness.span([anchor, *spoiled[slot]], 2, slot, usable=2 if slot == 5 else 4) for slot in range(6)]
        assert backend.verify(batch)() == [tokens[: kept + 1] for kept in accepted]
        verified = backend.logprobs()()
        assert len(verified) == 6 * 5
        backend.commit({slot: kept + 1 for slot, kept in enumerate(accepted)})
        for slot, kept in enumerate(accepted):
            assert backend.submit([harness.span([LAST_SAMPLED], 3 + kept, slot, sample=True)])() == [tokens[kept + 1]]
            own = [each.log_probability for each in verified[5 * slot :][: kept + 1] + backend.logprobs()()]
            assert own == pytest.approx([each.log_probability for each in logprobs[: kept + 2]], abs=1e-4)


def test_logits_that_are_not_finite_end_the_draws():
    with started(REFERENCE, seeded_artifact("qwen35", poisoned=True), None) as harness:
        assert harness.backend.verify([harness.span([UNUSED_TOKEN, 6], 0, usable=1)])() == [[NOT_FINITE]]


@cache
def distributions():
    """(p, q) of the token after `PROMPT`, and the mask under which p has six likely drafts and two impossible ones."""
    model, text = Formulas(seeded_artifact("qwen35", drafters=["dflash2"])), tuple(PROMPT)
    (residual,) = model.dflash("dflash2", text, 1, 1)
    logits = model.times("text/output_head", residual)
    order = np.argsort(-logits)
    p, q = np.zeros((2, VOCABULARY))
    q[order[:16]] = softmax((logits[order[:16]] + model.selector(residual, text[1], order[:16])) / TEMPERATURE)
    allowed = np.sort([*np.argsort(-q)[:6], *order[-2:]])
    p[allowed] = softmax(model.times("text/output_head", model.target(text)[1][1])[allowed] / TEMPERATURE)
    return p, q, np.packbits(p > 0, bitorder="little").view(np.uint32)


def judged_drafts(backend, seeds):
    """For each seed, DFlash2's draft and the sample that judges it. Every other one may not use its draft."""
    mask, pairs = distributions()[2], []
    with started(backend, seeded_artifact("qwen35", drafters=["dflash2"]), "dflash2", slots=SLOTS) as harness:
        harness.watched.watching, slots = False, range(SLOTS)
        for first in range(0, seeds, SLOTS):
            for slot in slots:
                harness.backend.open_slot(slot, Sampling(temperature=TEMPERATURE, seed=first + slot))
            harness.backend.submit([harness.forced(PROMPT, 0, 1, slot) for slot in slots])()
            harness.draft(1)
            drafts = [harness.backend.read_drafts(slot)[0] for slot in slots]
            batch = [
                harness.span([LAST_SAMPLED, drafted(1)], 1, slot, sample=True, masks=[mask, None], usable=slot % 2)
                for slot in slots
            ]
            pairs += zip(drafts, [samples[0] for samples in harness.backend.verify(batch)()], strict=True)
            harness.draft(0)
    return np.array(pairs).T


def chi_squared(tokens, p):
    expected, seen = len(tokens) * p[p > 0], np.bincount(tokens, minlength=len(p))[p > 0]
    assert seen.sum() == len(tokens)
    assert expected.min() >= 5
    return np.sum((seen - expected) ** 2 / expected)


@on_every_backend
def test_a_drawn_draft_is_judged_by_the_stated_rule(backend):
    (p, q, _), (drafts, tokens), expected = distributions(), judged_drafts(backend, SLOTS), []
    rest = np.flatnonzero(p > q)
    for seed, draft in enumerate(drafts):
        kept = uniform(seed, 2, 2**33) * q[draft] < p[draft]
        expected.append(draft if kept else rest[np.argmax(np.log((p - q)[rest]) + gumbel(seed, 2, rest))])
    assert 3 <= np.sum(drafts == expected) <= SLOTS - 3
    assert np.sum(tokens != expected) <= (0 if backend.fp32 else 1)


@pytest.mark.parametrize(
    ("backend", "seeds"), [(REFERENCE, 400), pytest.param(GPU, 2000, marks=pytest.mark.gpu)], ids=["reference", "gpu"]
)
def test_rejection_keeps_the_distribution_and_accepts_all_that_it_can(backend, seeds):
    (p, q, _), (drafts, tokens) = distributions(), judged_drafts(backend, seeds)
    assert chi_squared(tokens, p) <= CHI_SQUARED_LIMIT
    assert abs(np.mean(drafts == tokens) - np.minimum(p, q).sum()) <= 3.3 * 0.5 / np.sqrt(seeds)


def test_drawing_from_p_after_a_rejection_fails_that_test(monkeypatch):
    def misjudge(token, p, q, seed, position):
        kept = uniform(seed, position, 2**33) * q[token] < p[token]
        return token if kept else int(np.random.default_rng(seed).choice(len(p), p=p))

    monkeypatch.setattr(reference_sampling, "_judge", misjudge)
    assert chi_squared(judged_drafts(REFERENCE, 400)[1], distributions()[0]) > CHI_SQUARED_LIMIT
