"""Stages give the bits of one device. They are opened as `--devices` opens them."""

from contextlib import closing

import numpy as np
import pytest

from ninfer_cli.artifact.synthetic import config_27b
from ninfer_cli.engine.cache.pools import pages_for
from ninfer_cli.engine.runtime import Runtime, RuntimeOptions
from ninfer_cli.engine.scoring import Passage, score_passages
from ninfer_cli.engine.spec.config import Speculation
from ninfer_cli.gpu import cuda_device
from ninfer_cli.ops.batch import PAGE_TOKENS, Sampling
from ninfer_cli.ops.cuda.runtime.staging import PASSES_IN_FLIGHT
from tests.emulator import EmulatedDevice
from tests.engine.toys import Oracle
from tests.golden.models import CONFIGS, MOE, TOKEN_IDS, VOCABULARY, seeded_artifact
from tests.golden.scenes import SCENES
from tests.model.vision.scenes import SMALL
from tests.ops.cuda.support.answers import SAMPLING, answers
from tests.ops.cuda.support.devices import H100, DryDevice
from tests.support.backends import finish
from tests.support.matchers import RuleMatcher
from tests.support.random_models import random_artifact


@pytest.fixture(params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def devices(request, monkeypatch):
    if request.param == "emulator":
        monkeypatch.setattr(cuda_device, "CudaDevice", lambda index: EmulatedDevice(memory=2 << 30))


def opened(artifact, split, **options):
    sizes = {"max_context": 256, "device_profile": "off", "kv_headroom_mib": 0, "host_cache_mib": 16, **options}
    options = RuntimeOptions.of(backend="cuda", devices=(0,) * len(split), stage_layers=split, **sizes)
    return closing(Runtime(artifact, options, artifact.config()["vocab_size"]))


def assert_alike(work, artifact, split, **options):
    """`work` takes a runtime and returns what must not differ. So does this."""
    with opened(artifact, (), **options) as runtime:
        expected = work(runtime)
    with opened(artifact, split, **options) as runtime:
        assert len(runtime.backend.earlier) == len(split) - 1
        np.testing.assert_equal(work(runtime), expected)
    return expected


@pytest.mark.parametrize("name", [*CONFIGS, pytest.param(MOE, marks=pytest.mark.slow)])
def test_answers_logits_and_scores(devices, name):
    def work(runtime):
        [scores] = score_passages(runtime, [Passage(TOKEN_IDS[:12])])
        logits = runtime.logits(TOKEN_IDS[:3])
        assert np.isfinite(logits).all()
        return answers(runtime, TOKEN_IDS[:19], TOKEN_IDS[19:22]), logits, scores.log_probabilities

    assert_alike(work, seeded_artifact(name), (1, 1), slots=2, prefill_chunk=8)


@pytest.mark.slow
def test_masks_that_are_uploaded_after_the_layers(devices):
    """Each mask allows a tenth of the ids, which differ from those of the mask before."""

    def work(runtime):
        tenths = iter(range(10))

        def rule(drafts):
            return [np.packbits(np.arange(VOCABULARY) % 10 == next(tenths), bitorder="little").view(np.uint32)]

        free = runtime.add(TOKEN_IDS[:3], SAMPLING, 8)
        return finish(runtime, runtime.add(TOKEN_IDS[3:7], SAMPLING, 8, matcher=RuleMatcher(rule)), free)

    masked, _ = assert_alike(work, seeded_artifact("qwen35"), (1, 1), slots=2, prefill_chunk=8)
    assert [token % 10 for token in masked] == list(range(8))


@pytest.mark.slow
@pytest.mark.parametrize("drafter", ["mtp", "dflash2"])
def test_drafts(devices, drafter):
    """The drafter's own are seldom accepted, so the true continuation is offered too."""

    def work(runtime):
        greedy = Sampling(top_logprobs=3)
        [own] = answers(runtime, TOKEN_IDS[:7], sampling=greedy)
        drafts = runtime.backend.read_drafts(0)[:3]
        [copied] = answers(runtime, TOKEN_IDS[:7], sampling=greedy, copies=Oracle(own[0], 4, [2, 0, 1, 3]))
        return own, drafts, copied

    artifact = seeded_artifact("qwen35", drafters=[drafter])
    *_, (*_, accepted) = assert_alike(work, artifact, (1, 1), speculation=Speculation(drafter, 3))
    assert accepted > 0


def test_a_prefix_comes_back_from_the_host_to_a_stage_without_attention(devices):
    def work(runtime):
        first = answers(runtime, TOKEN_IDS[:36], samples=1, breakpoints=[34])
        answers(runtime, TOKEN_IDS[:2], samples=1)
        assert runtime.occupancy().host_pages_cached > 0
        return first, answers(runtime, TOKEN_IDS[:34] + TOKEN_IDS[:2], samples=2)

    options = {"prefix_cache": True, "max_context": 64, "kv_capacity": 64}
    _, [(_, _, reused, _)] = assert_alike(work, seeded_artifact("qwen35"), (1, 1), **options)
    assert reused == 34


@pytest.mark.slow
def test_riders_whose_updates_are_pending_on_an_earlier_stage(devices):
    def work(runtime):
        return answers(runtime, *(TOKEN_IDS[at : at + 2] for at in range(4)), TOKEN_IDS[:30], samples=9)

    assert_alike(work, seeded_artifact("qwen35"), (1, 1), slots=5, prefill_chunk=16)


@pytest.mark.slow
def test_images(devices):
    def work(runtime):
        return answers(runtime, SCENES["several"].token_ids, samples=2, images=SCENES["several"].images)

    assert_alike(work, seeded_artifact("qwen35", vision=True), (1, 1), vision=SMALL, prefill_chunk=8)


def test_the_host_queues_a_prompt_without_waiting_for_the_last_stage(monkeypatch):
    waits = []

    def open_device(index):
        device = DryDevice(H100)
        device.mark = lambda: lambda: waits.append(device)
        return device

    monkeypatch.setattr(cuda_device, "CudaDevice", open_device)
    with opened(seeded_artifact("qwen35"), (1, 1), prefill_chunk=8) as runtime:
        sequence = runtime.add(TOKEN_IDS, SAMPLING, 1)
        waits.clear()
        for _ in range(PASSES_IN_FLIGHT - 1):
            runtime.step()
        assert (sequence.cached, set(waits)) == (8 * PASSES_IN_FLIGHT, {runtime.backend.earlier[0].ops.device})


def test_no_kernel_overlaps_the_upload_before_it(monkeypatch):
    """An image's rows arrive in the middle of a pass, and a later stage has no embedding to begin with."""
    after_uploads = set()

    class Watcher(DryDevice):
        uploaded = False

        def upload(self, target, source):
            self.uploaded = True

        def launch(self, kernel, grid, arguments, pdl=True):
            if self.uploaded:
                after_uploads.add((kernel.name, pdl))
            self.uploaded = False

    monkeypatch.setattr(cuda_device, "CudaDevice", lambda index: Watcher(H100))
    with opened(seeded_artifact("qwen35", vision=True), (1, 1), vision=SMALL, cuda_graph=False) as runtime:
        answers(runtime, SCENES["image"].token_ids, images=SCENES["image"].images)
        finish(runtime, runtime.add([5], SAMPLING, 1, matcher=RuleMatcher(lambda drafts: [])))
    names = "weights_pack", "vision_embed", "residual_embed", "residual_rms_norm", "gemm_mma", "sample_logits"
    assert after_uploads == {(name, False) for name in names}


@pytest.mark.slow
def test_three_stages_behind_a_prompt_that_the_library_multiplies(devices):
    config = CONFIGS["qwen35"] | {"num_hidden_layers": 4, "layer_types": CONFIGS["qwen35"]["layer_types"] * 2}
    artifact = random_artifact(config | {"vocab_size": 4 * VOCABULARY}, drafters=["dflash2"])
    options = {"prefill_chunk": 200, "speculation": Speculation("dflash2", 3)}
    assert_alike(lambda runtime: answers(runtime, (TOKEN_IDS * 3)[:205]), artifact, (1, 2, 1), **options)


@pytest.mark.gpu
@pytest.mark.parametrize("drafter", [None, "mtp", "dflash2"])
def test_real_widths_with_chunks_in_flight(drafter):
    artifact = random_artifact(config_27b(layers=8) | {"vocab_size": 8192}, drafters=[drafter] if drafter else [])
    prompts = np.random.default_rng(0).integers(8192, size=(3, 2500)).tolist()
    options = {"max_context": 3000, "slots": 3, "prefill_chunk": 512, "speculation": drafter and Speculation(drafter)}
    # On a crowded card the cache would shrink, and the first answer, which `answers` keeps, would block the others.
    options["kv_capacity"] = 3 * pages_for(3000) * PAGE_TOKENS
    assert_alike(lambda runtime: answers(runtime, *prompts, samples=200), artifact, (3, 1, 4), **options)
