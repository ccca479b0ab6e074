"""A model with weights on the host gives the bits that it gives with all of them on the GPU."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.hf.config import artifact_config
from ninfer_cli.artifact.quant.formats import Q5
from ninfer_cli.artifact.requantise import _Requantised
from ninfer_cli.artifact.synthetic import SYNTHETIC
from ninfer_cli.engine.runtime import Runtime, RuntimeOptions
from ninfer_cli.engine.scoring import Passage, score_passages
from ninfer_cli.engine.spec.config import Speculation
from ninfer_cli.gpu import cuda_device
from ninfer_cli.ops.batch import Sampling
from ninfer_cli.ops.offload import Offload
from tests.emulator import EmulatedDevice
from tests.engine.toys import Oracle
from tests.golden.families import CHECKPOINTS
from tests.golden.models import MOE, MOE_CONFIG, TOKEN_IDS, VISION_CONFIG, seeded_artifact
from tests.golden.scenes import SCENES
from tests.model.vision.scenes import SMALL
from tests.ops.cuda.support.answers import answers
from tests.ops.cuda.support.devices import card
from tests.support.fixtures import upstream
from tests.support.offloading import offloading
from tests.support.random_models import random_artifact

EVERYTHING = Offload(embedding=True, cached_share=0.5, streamed_share=1)


@pytest.fixture(params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def assert_alike(request, monkeypatch):
    """Checks that `work`, which takes a runtime, returns the same with each `Offload` as with none."""

    def opened(artifact, late_forks, capability, options):
        def emulated(index):
            device = EmulatedDevice(card(4, 64 if capability == 75 else 99, capability), memory=2 << 30)
            device.late_forks = late_forks
            return device

        if request.param == "emulator":
            monkeypatch.setattr(cuda_device, "CudaDevice", emulated)
        sizes = {"max_context": 256, "device_profile": "off", "kv_headroom_mib": 0, "host_cache_mib": 0, **options}
        return closing(Runtime(artifact, RuntimeOptions.of(backend="cuda", **sizes), artifact.config()["vocab_size"]))

    def check(work, artifact, *offloads, capability=80, **options):
        with opened(artifact, False, capability, options) as runtime:
            assert not runtime.offloaded.total
            expected = work(runtime)
        runtimes = []
        for index, offload in enumerate(offloads):  # Every second one runs its forks as late as it may.
            with offloading(offload), opened(artifact, index % 2 == 1, capability, options) as runtime:
                np.testing.assert_equal(work(runtime), expected)
                runtimes.append((runtime.offloaded, runtime.expert_counts()))
        return runtimes

    return check


def everything(runtime):
    """Grouped GEMMs, GEMVs for several tokens, and decode steps for two sequences and for one, in graphs."""
    logits = runtime.logits(TOKEN_IDS[:21])
    assert np.isfinite(logits).all()
    [scores] = score_passages(runtime, [Passage(TOKEN_IDS[:10])])
    together, alone = answers(runtime, TOKEN_IDS[:3], TOKEN_IDS[3:5]), answers(runtime, TOKEN_IDS[5:6])
    return logits, scores.log_probabilities, together, alone


def test_experts_with_no_cache_a_small_one_and_a_whole_one(assert_alike):
    shares = (Offload(cached_share=share) for share in (0, 0.34, 1))
    none, small, whole = assert_alike(everything, seeded_artifact(MOE), *shares, slots=2, prefill_chunk=17)
    assert [3 * sizes.cached_experts // sizes.experts for sizes, _ in (none, small, whole)] == [0, 1, 3]
    assert none[1].hit_rate == 0 < small[1].hit_rate < whole[1].hit_rate == 1
    assert none[1].lookups == small[1].lookups == whole[1].lookups


@pytest.mark.parametrize("name", ["qwen35", "llama"])
def test_streamed_layers_and_an_embedding_that_is_not_the_head(assert_alike, name):
    shares = (Offload(embedding=True, streamed_share=share) for share in (1, 0.4))
    (whole, _), (part, _) = assert_alike(everything, seeded_artifact(name), *shares, slots=2, prefill_chunk=17)
    assert 0.4 * whole.streamed <= part.streamed < whole.streamed
    assert bool(whole.embedding) == (name == "qwen35")


@pytest.mark.slow
def test_late_copies_of_all_layers_and_early_copies_of_some(assert_alike):
    shares = (Offload(streamed_share=share) for share in (0.4, 1))
    assert_alike(everything, seeded_artifact("qwen35"), *shares, slots=2, prefill_chunk=17)


@pytest.mark.slow
@pytest.mark.parametrize("cuda_graph", [True, False], ids=["graphs", "eager"])
def test_wide_passes_between_narrow_ones(assert_alike, cuda_graph):
    def work(runtime):
        return [answers(runtime, [first, *TOKEN_IDS[:69]], samples=2) for first in range(1, 5)]

    wide = Offload(embedding=True, cached_share=0.34, streamed_share=0.5, stream_experts_from=65)
    assert_alike(work, seeded_artifact(MOE), wide, wide, prefill_chunk=66, cuda_graph=cuda_graph)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tiny-moe", "tiny-dense", "tiny-nvfp4"])
def test_files_in_ninfers_packing(assert_alike, name):
    with Artifact.open(upstream(name)[0]) as artifact:
        assert_alike(everything, artifact, EVERYTHING, slots=2, prefill_chunk=17)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [70, 75, 90])
def test_other_tiers(assert_alike, capability):
    assert_alike(everything, seeded_artifact(MOE), EVERYTHING, capability=capability, slots=2, prefill_chunk=17)


@pytest.mark.slow
def test_gguf_blocks(assert_alike):
    config = MOE_CONFIG | {"hidden_size": 256, "moe_intermediate_size": 256, "shared_expert_intermediate_size": 256}
    artifact = random_artifact(config, SYNTHETIC["qwen38-27b-gguf"].recipe)
    assert_alike(everything, artifact, EVERYTHING, slots=2, prefill_chunk=17)


@pytest.mark.slow
def test_no_shared_expert_and_a_gate_and_an_up_of_two_formats(assert_alike):
    artifact = random_artifact(artifact_config(CHECKPOINTS["qwen3_moe"]), "q8")
    mixed = _Requantised(artifact, {r".*/experts/\d+/up": Q5})
    assert_alike(everything, mixed, EVERYTHING, EVERYTHING, slots=2, prefill_chunk=17)


@pytest.mark.slow
@pytest.mark.parametrize("drafter", ["mtp", "dflash2"])
def test_drafts(assert_alike, drafter):
    """The drafter's own are seldom accepted, so the true continuation is offered too."""

    def work(runtime):
        greedy = Sampling(top_logprobs=3)
        [own] = answers(runtime, TOKEN_IDS[:19], sampling=greedy)
        drafts = runtime.backend.read_drafts(0)[:3]
        [copied] = answers(runtime, TOKEN_IDS[:19], sampling=greedy, copies=Oracle(own[0], 4, [2, 0, 1, 3]))
        assert copied[-1] > 0
        return own, drafts, copied

    artifact = random_artifact(MOE_CONFIG, drafters=[drafter])
    assert_alike(work, artifact, EVERYTHING, speculation=Speculation(drafter, 3), prefill_chunk=17)


@pytest.mark.slow
def test_an_overlay_borrows_only_weights_that_stay(assert_alike):
    def work(runtime):
        assert runtime.tower.memory.weights == 0
        return answers(runtime, SCENES["several"].token_ids, samples=2, images=SCENES["several"].images)

    artifact = random_artifact(MOE_CONFIG | {"vocab_size": 65_536}, vision=VISION_CONFIG)
    assert_alike(work, artifact, EVERYTHING, vision=replace(SMALL, overlay=True), prefill_chunk=8)


@pytest.mark.slow
def test_stages(assert_alike):
    stages = {"devices": (0, 0), "stage_layers": (1, 1)}
    assert_alike(everything, seeded_artifact(MOE), EVERYTHING, EVERYTHING, slots=2, prefill_chunk=17, **stages)
