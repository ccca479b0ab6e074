"""A verifying pass draws what plain decoding would, whatever the drafts are."""

from functools import cache

import numpy as np
import pytest

from ninfer_cli.ops.batch import LAST_SAMPLED, NOT_FINITE, Sampling, drafted
from tests.golden.models import TOKEN_IDS, UNUSED_TOKEN, VOCABULARY, seeded_artifact
from tests.model.drafters.drafting import on_every_backend, started
from tests.model.drafters.formulas import Formulas, gumbel, softmax
from tests.support.backends import REFERENCE

PROMPT = TOKEN_IDS[:2]
TEMPERATURE = 4.0
SLOTS = 16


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


@on_every_backend
def test_a_sampled_draft_shares_the_noise_of_the_token_that_judges_it(backend):
    (p, q, _), pairs = distributions(), judged_drafts(backend, SLOTS)
    for actual, chances in zip(pairs, (q, p), strict=True):
        ids = np.flatnonzero(chances)
        expected = [ids[np.argmax(np.log(chances[ids]) + gumbel(seed, 2, ids))] for seed in range(SLOTS)]
        assert np.sum(actual != expected) <= (0 if backend.fp32 else 1)
    assert 3 <= np.sum(pairs[0] == pairs[1]) <= SLOTS - 3


@pytest.mark.parametrize("kind", ["mtp", "dflash"])
@on_every_backend
def test_skipped_tokens_hide_what_an_earlier_sequence_left_in_the_drafters_cache(backend, kind):
    def logits_after(earlier, skip):
        harness.take_in(earlier, [70])
        harness.take_in(TOKEN_IDS, [60])
        for start in range(60, 66):
            harness.backend.submit([harness.forced(TOKEN_IDS, start, start + 1)])()
            if skip and start == 60:
                harness.backend.skip_drafter([harness.span([0] * 6, start)])
        harness.backend.submit([harness.forced(TOKEN_IDS, 66, 67)])()
        return harness.draft(1)[0]

    with started(backend, seeded_artifact("qwen35", drafters=[kind]), kind) as harness:
        for skip in (True, False):
            assert np.array_equal(logits_after([5] * 71, skip), logits_after([6] * 71, skip)) == skip
