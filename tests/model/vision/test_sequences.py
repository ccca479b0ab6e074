"""Sequences with images: generating, resuming and drafting."""

from dataclasses import replace

import numpy as np
import pytest

from ninfer_cli.base.errors import NinferError
from ninfer_cli.engine.options import VisionOptions
from ninfer_cli.engine.spec.config import Speculation
from ninfer_cli.ops.batch import Sampling
from tests.golden.models import TOKEN_IDS, seeded_artifact
from tests.golden.scenes import SCENES, noise, scene
from tests.model.vision.scenes import SMALL, scene_logits
from tests.support.backends import REFERENCE, Driver, finish

SAMPLES = 6
LOGPROBS = Sampling(top_logprobs=2)


def answer(runtime, shown, sampling=LOGPROBS, **options):
    sequence = runtime.add(shown.token_ids, sampling, SAMPLES, images=shown.images, **options)
    finish(runtime, sequence)
    runtime.release(sequence)
    return sequence


def assert_answers(kind, shown, sequence):
    """The reference's logits are transformers', as test_tower.py shows."""
    with REFERENCE.runtime(seeded_artifact("qwen35", vision=True), vision=SMALL) as runtime:
        logits = scene_logits(runtime, sequence.tokens[:-1], shown.images, [len(sequence.tokens) - 1])
    expected = logits[len(shown.token_ids) - 1 :]
    kind.assert_greedy(sequence.tokens[-SAMPLES:], expected)
    own = (expected - np.logaddexp.reduce(expected, -1, keepdims=True))[np.arange(SAMPLES), sequence.tokens[-SAMPLES:]]
    assert np.abs([logprobs.log_probability for logprobs in sequence.logprobs] - own).max() <= (
        1e-3 if kind.fp32 else 0.25
    )


def count_encodings(runtime):
    encode, seen = runtime.tower.encode, []
    runtime.tower.encode = lambda image: (seen.append(image), encode(image))[1]
    return seen


def test_prompts_share_passes_and_each_image_is_encoded_once(backend):
    """Passes of one shape repeat here, so one that was replayed as a graph would have the wrong image."""
    scenes = SCENES.values()
    with backend.runtime(seeded_artifact("qwen35", vision=True), vision=SMALL, slots=3, prefill_chunk=8) as runtime:
        encoded = count_encodings(runtime)
        sequences = [runtime.add(each.token_ids, LOGPROBS, SAMPLES, images=each.images) for each in scenes]
        finish(runtime, *sequences)
    assert len(encoded) == sum(len(each.images) for each in scenes)
    for shown, sequence in zip(scenes, sequences, strict=True):
        assert_answers(backend, shown, sequence)


@pytest.mark.parametrize("place", [40, 45], ids=["inside", "after"])
def test_a_prefix_is_reused_only_for_the_same_image(place):
    first, other = SCENES["image"], scene((5, 8), seed=9)
    turned = first._replace(images=[first.images[0]._replace(image=noise(8, 5, seed=1))])
    assert first.token_ids == other.token_ids
    with REFERENCE.runtime(seeded_artifact("qwen35", vision=True), vision=SMALL, prefix_cache=True) as runtime:
        encoded = count_encodings(runtime)
        sequences = [answer(runtime, shown, breakpoints=[place]) for shown in (first, other, turned, first)]
        as_text = answer(runtime, first._replace(images=[]))
    assert [sequence.reused for sequence in (*sequences, as_text)] == [0, 0, 0, place, 0]
    assert len(encoded) == 3 + (place < first.images[0].end)
    for shown, sequence in zip((first, other, turned, first), sequences, strict=True):
        assert_answers(REFERENCE, shown, sequence)


def test_a_preempted_sequence_sees_its_image_again():
    scenes = [scene((7, 7), seed=seed) for seed in range(2)]
    options = {"slots": 2, "max_context": 128, "kv_capacity": 192}
    with REFERENCE.runtime(seeded_artifact("qwen35", vision=True), vision=SMALL, **options) as runtime:
        sequences = [runtime.add(each.token_ids, LOGPROBS, SAMPLES, images=each.images) for each in scenes]
        finish(runtime, sequences[0])
        runtime.release(sequences[0])
        finish(runtime, sequences[1])
        assert runtime.occupancy().preemptions == 1
    assert_answers(REFERENCE, scenes[1], sequences[1])


@pytest.mark.slow
@pytest.mark.parametrize("drafter", ["mtp", "dflash2"])
def test_drafts_leave_the_answer_as_it_is(backend, drafter):
    artifact, shown = seeded_artifact("qwen35", drafters=[drafter], vision=True), SCENES["image"]
    with backend.runtime(artifact, vision=SMALL, speculation=Speculation(drafter, 3)) as runtime:
        sequence = answer(runtime, shown)
    assert sequence.acceptance.rounds > 0
    assert_answers(backend, shown, sequence)


def test_a_drafter_goes_on_from_the_shifted_positions(backend):
    """Rotation depends only on distances, so a shift of every token must leave the drafts alone."""
    artifact, drafts = seeded_artifact("qwen35", drafters=["mtp"]), []
    with backend.runtime(artifact, speculation=Speculation("mtp", 7)) as runtime:
        for shift in (0, 500):
            runtime.backend.open_slot(0, Sampling())
            runtime.backend.submit([replace(Driver(runtime).span(TOKEN_IDS, 0, 8), sample=True, shift=shift)])()
            runtime.backend.draft(7)
            drafts.append(runtime.backend.read_drafts(0)[:7])
    assert drafts[0] == drafts[1]


def test_a_image_needs_the_tower():
    with REFERENCE.runtime(seeded_artifact("qwen35", vision=True)) as runtime:
        with pytest.raises(NinferError, match="needs --vision"):
            answer(runtime, SCENES["image"])
        assert not runtime.busy


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ((False, None, None), None),
        ((True, None, None), VisionOptions(False, 16_384)),
        ((True, "overlay", 64), VisionOptions(True, 64)),
        ((True, "cpu", None), VisionOptions(True, 256)),
    ],
)
def test_residencies(asked, expected):
    assert VisionOptions.asked(*asked) == expected


@pytest.mark.parametrize(
    ("asked", "complaint"),
    [((False, "cpu", None), "need --vision"), ((True, None, 63), "from 64"), ((True, "disk", None), "one of resident")],
)
def test_mistakes_in_the_flags_are_named(asked, complaint):
    with pytest.raises(NinferError, match=complaint):
        VisionOptions.asked(*asked)
