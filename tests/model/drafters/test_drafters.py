"""Each drafter against its formulas, and MTP against the logits of transformers."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.ops.batch import LAST_SAMPLED, Sampling
from tests.golden.models import TOKEN_IDS, VOCABULARY, golden, seeded_artifact
from tests.model.drafters.drafting import on_every_backend, started
from tests.model.drafters.formulas import Formulas, gumbel
from tests.support.backends import BF16_TIE, FP32_MAX_ERROR, REFERENCE
from tests.support.fixtures import upstream

KINDS = ("mtp", "dflash", "dflash2")
PUBLIC = VOCABULARY - 20
TEXTS = [tuple(np.random.default_rng(seed).integers(1, PUBLIC, size).tolist()) for seed, size in enumerate([160, 90])]
CANDIDATES = 16


@cache
def formulas():
    return Formulas(seeded_artifact("qwen35", drafters=KINDS))


def check_drafts(backend, harness, kind, count, anchors, sampling=None):
    """Draft, and judge each span that drew. `anchors` has its slot's text and the index of the token that it drew."""
    logits, model = harness.draft(count), formulas()
    first_drafts = harness.backend.first_drafts(list(anchors))()
    assert first_drafts == [harness.backend.read_drafts(slot)[0] for slot in anchors]
    # MTP proposes a row of each span at a time, and DFlash all of each span's, its anchor's first.
    logits = np.stack(logits, 1) if kind == "mtp" else logits[0].reshape(len(anchors), 1 + count, -1)[:, 1:]
    short = harness.watched.token_ids is not None
    ids = model.w["proposal/token_ids"].astype(int) if short else np.arange(VOCABULARY)
    for own, (slot, (text, anchor)) in zip(logits, anchors.items(), strict=True):
        drafts = harness.backend.read_drafts(slot)[:count]
        residuals = model.mtp(text, anchor, drafts) if kind == "mtp" else model.dflash(kind, text, anchor, count)
        expected = model.times("proposal/head" if short else "text/output_head", residuals)
        backend.assert_logits(own, expected)
        expected[:, ids >= PUBLIC] = -np.inf
        rows = [ids.tolist().index(draft) for draft in drafts]
        if kind != "dflash2" and not sampling:
            backend.assert_greedy(rows, expected)
            continue
        tie = FP32_MAX_ERROR if backend.fp32 else BF16_TIE
        for index, (row, previous) in enumerate(zip(rows, [text[anchor], *drafts], strict=False)):
            scores = expected[index] + (model.selector(residuals[index], previous, ids) if kind == "dflash2" else 0)
            if sampling:
                scores += sampling.temperature * gumbel(sampling.seed, anchor + 1 + index, ids)
            best_left_out, worst_candidate = np.sort(expected[index])[[-CANDIDATES - 1, -CANDIDATES]]
            assert expected[index, row] >= worst_candidate - tie
            assert scores[row] >= scores[expected[index] > best_left_out + tie].max() - tie


def verify(harness, anchors, drafts, accepted):
    """Verify each text's own next tokens, spoiled after the accepted ones. Returns the new anchors."""
    batch = []
    for (slot, (text, anchor)), kept in zip(anchors.items(), accepted, strict=True):
        truth = text[anchor + 1 : anchor + 2 + drafts]
        given = [token if index < kept else token - 1 for index, token in enumerate(truth[:-1])]
        masks = list(map(harness.only, truth))
        batch.append(harness.span([LAST_SAMPLED, *given], anchor, slot, sample=True, masks=masks, usable=drafts))
    samples = dict(zip(anchors, harness.backend.verify(batch)(), strict=True))
    assert [len(tokens) - 1 for tokens in samples.values()] == accepted
    return {slot: (text, anchor + len(samples[slot])) for slot, (text, anchor) in anchors.items()}


def test_the_formulas_give_the_logits_of_transformers():
    logits = formulas().times("text/output_head", formulas().target(tuple(TOKEN_IDS))[1])
    assert np.abs(logits - golden("qwen35")["logits"]).max() <= FP32_MAX_ERROR


@pytest.mark.parametrize(("kind", "proposal_head"), [("mtp", True), ("dflash", False), ("dflash2", True)])
@on_every_backend
def test_drafts_follow_the_formulas_through_a_sequence(backend, kind, proposal_head):
    """The long text laps a window's ring within one pass. The short one crosses a page's edge and fills the window."""
    long, short = TEXTS
    most = 2 if kind == "mtp" else 15
    with started(backend, seeded_artifact("qwen35", drafters=[kind]), kind, proposal_head, PUBLIC, slots=3) as harness:
        harness.take_in(long, [7, 115], slot=2)
        idle = harness.span(long[:3], 0, 0, following=long[3])
        harness.backend.submit([harness.forced(long, 115, 120, slot=2), idle, harness.forced(short, 0, 60, slot=1)])()
        anchors = {2: (long, 120), 1: (short, 60)}
        check_drafts(backend, harness, kind, 3, anchors)

        for drafts, accepted, count in (7, [0, 7], 1), (3, [2, 1], 0), (5, [5, 3], most):
            before, anchors = anchors, verify(harness, anchors, drafts, accepted)
            if count:
                check_drafts(backend, harness, kind, count, anchors)
            else:
                harness.draft(0)
            harness.backend.commit({slot: anchors[slot][1] - before[slot][1] for slot in anchors})

        # A stop keeps one token of the longest round, after which all that was written ahead must have done no harm.
        verify(harness, {2: anchors[2]}, 15, [15])
        harness.draft(most)
        harness.backend.commit({2: 1})
        harness.backend.save_state(2, harness.snapshot)
        harness.backend.load_state(0, harness.snapshot)
        harness.backend.copy_pages(harness.tables[2].tolist(), harness.tables[0].tolist())
        end = anchors[2][1] + 1
        harness.backend.submit([harness.forced(long, end, end + 1)])()
        check_drafts(backend, harness, kind, 2, {0: (long, end + 1)})


@pytest.mark.parametrize(("kind", "count"), [("mtp", 3), ("dflash", 7), ("dflash2", 15)])
@on_every_backend
def test_drafts_are_sampled_with_the_slots_temperature_noise_and_filters(backend, kind, count):
    text, warm = TEXTS[1], Sampling(temperature=2.5, seed=11)
    narrow = [replace(warm, **cut) for cut in ({"top_k": 1}, {"top_p": 0.01}, {"min_p": 1.0})]
    with started(backend, seeded_artifact("qwen35", drafters=[kind]), kind, tokenizer_size=PUBLIC) as harness:
        for sampling in (warm, *narrow):
            harness.backend.open_slot(0, sampling)
            harness.backend.submit([harness.forced(text, 0, 5)])()
            check_drafts(backend, harness, kind, count, {0: (text, 5)}, warm if sampling is warm else None)


@on_every_backend
def test_a_window_is_state_and_a_full_layer_is_pages(backend):
    """Also, a Llama model takes a DFlash drafter, whose caches stay unquantised."""
    artifact, plans = seeded_artifact("llama", drafters=["dflash"]), {}
    for kind in None, "dflash":
        with started(backend, artifact, kind, kv_dtype="int8") as harness:
            plans[kind] = harness.plan
    token_bytes = 2 * 2 * 64 * (4 if backend.fp32 else 2)
    assert plans["dflash"].page - plans[None].page == 64 * token_bytes
    assert plans["dflash"].state - plans[None].state >= (64 + 30) * token_bytes


@pytest.mark.parametrize("proposal_head", [False, True], ids=["full-head", "proposal-head"])
@on_every_backend
def test_mtp_gives_the_logits_of_transformers(backend, proposal_head):
    path, expected = upstream("tiny-dense")
    tokens, first = expected["token_ids"], 133 if proposal_head else 0
    with Artifact.open(path) as artifact, started(backend, artifact, "mtp", proposal_head, 507) as harness:
        harness.take_in(tokens, [37, 107, first] if first else [])
        harness.backend.submit([harness.forced(tokens, first, len(tokens) - 1)])()
        harness.draft(1)
        draft = harness.backend.read_drafts(0)[0]
    logits = expected["proposal_last_logits" if proposal_head else "mtp_logits"]
    ids = expected["proposal_token_ids"].tolist() if proposal_head else list(range(507))
    backend.assert_logits(harness.watched.whole, logits)
    backend.assert_greedy([ids.index(draft)], logits[-1:, : len(ids)])


@pytest.mark.parametrize("kind", KINDS)
def test_a_drafter_that_gives_nan_still_drafts_public_ids(kind):
    artifact = seeded_artifact("qwen35", poisoned=True, drafters=[kind])
    with started(REFERENCE, artifact, kind, tokenizer_size=PUBLIC) as harness:
        harness.backend.open_slot(0, Sampling(temperature=1))
        harness.backend.submit([harness.forced([5, 6, 0], 0, 2)])()
        assert np.isnan(harness.draft(3)[0]).all()
        assert all(0 <= draft < PUBLIC for draft in harness.backend.read_drafts(0))
