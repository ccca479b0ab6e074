"""The tower, and the model behind it, give what transformers gives."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from ninfer_cli.base.errors import NinferError
from ninfer_cli.model import build_model
from ninfer_cli.model.vision import read_tower
from ninfer_cli.ops.backend import MemoryPlan, Residency
from ninfer_cli.ops.config import BackendConfig
from ninfer_cli.ops.cuda.runtime.overlay import Overlay
from ninfer_cli.ops.cuda.runtime.workspace import Workspace
from tests.emulator import EmulatedDevice
from tests.emulator.transfers import get
from tests.golden.models import TOKEN_IDS, VISION_CONFIG, golden, seeded_artifact
from tests.golden.scenes import SCENES, VISION, noise
from tests.gpu.cards import emulated
from tests.model.vision.scenes import SMALL, scene_logits
from tests.support.backends import EMULATOR, GPU, REFERENCE, rms

BF16_FEATURE_ERROR = 0.02
"""As a share of the features' RMS."""
KERNELS = [pytest.param(EMULATOR, id="emulator"), pytest.param(GPU, id="gpu", marks=pytest.mark.gpu)]


def assert_features(kind, actual, expected):
    assert (actual.dtype, actual.shape) == (np.float32, expected.shape)
    assert rms(actual - expected, axis=-1).max() <= (1e-5 if kind.fp32 else BF16_FEATURE_ERROR) * rms(expected)


@pytest.mark.parametrize("name", SCENES)
def test_features_and_logits(backend, name):
    (token_ids, images, _), expected = SCENES[name], golden(VISION)
    with backend.runtime(seeded_artifact("qwen35", vision=True), vision=SMALL) as runtime:
        features = np.concatenate([runtime.tower.encode(each.image) for each in images])
        logits = scene_logits(runtime, token_ids, images, [2, 9, 10, len(token_ids) - 3])
    assert_features(backend, features, expected[f"{name}_features"])
    backend.assert_logits(logits, expected[f"{name}_logits"])


@pytest.mark.slow
@pytest.mark.parametrize("tier", [70, 75])
def test_features_on_tiers_without_the_library(tier):
    kind = emulated(tier)
    with kind.runtime(seeded_artifact("qwen35", vision=True), vision=SMALL) as runtime:
        features = runtime.tower.encode(SCENES["image"].images[0].image)
    assert_features(kind, features, golden(VISION)["image_features"])


@pytest.mark.parametrize("kind", KERNELS)
def test_an_overlay_takes_no_memory_and_leaves_the_model_as_it_was(kind):
    artifact, images = seeded_artifact("qwen35", vision=True), [noise(5, 8), noise(1, 2), noise(6, 3)]
    with kind.runtime(artifact, vision=SMALL) as runtime:
        expected, logits = [runtime.tower.encode(each) for each in images], runtime.logits(TOKEN_IDS[:8])
        needed, resident_weights = runtime.tower.memory.weights, runtime.plan.weights

    def large(limits):
        """The tiny model's weights, and after them as much again as the tower needs."""
        backend = kind.make(limits)
        plan = backend.plan
        backend.plan = lambda *model: (backend.ops.workspace.weights(needed), plan(*model))[1]
        return backend

    with replace(kind, make=large).runtime(artifact, vision=replace(SMALL, overlay=True)) as runtime:
        assert (runtime.tower.memory.weights, runtime.plan.weights) == (0, resident_weights)
        assert runtime.plan.host > needed
        memory, device = runtime.backend.ops.workspace.matrix_memory, runtime.backend.ops.device
        before = get(device, memory.pointer, memory.size, np.uint8)
        for image, features in zip(images, expected, strict=True):
            np.testing.assert_array_equal(runtime.tower.encode(image), features)
            np.testing.assert_array_equal(get(device, memory.pointer, memory.size, np.uint8), before)
        np.testing.assert_array_equal(runtime.logits(TOKEN_IDS[:8]), logits)


def test_an_overlay_that_is_interrupted_as_it_moves_in_gives_the_weights_back(monkeypatch):
    device, limits = EmulatedDevice(), BackendConfig(1, 1, 1)
    lender = Workspace(device, limits)
    lent, overlay = lender.weights(1024), Overlay(lender, limits)
    own = overlay.weights(256, Residency.HOST)
    overlay.constant(np.ones(1, np.float32))
    assert overlay.plan() == MemoryPlan(host=2 * 512), "its own two buffers, and a copy of what they cover"
    lender.allocate(0)
    device.upload(lent.pointer, np.ones(lent.size, np.uint8))
    with overlay.loading():
        device.clear(own.pointer, own.size)

    def interrupted(target, source):
        monkeypatch.undo()
        device.upload(target, source)
        raise KeyboardInterrupt

    monkeypatch.setattr(device, "upload", interrupted)
    with pytest.raises(KeyboardInterrupt), overlay.in_place():
        pass
    assert set(get(device, lent.pointer, lent.size, np.uint8)) == {1}


def test_an_overlay_on_too_small_a_model_is_resident():
    artifact = seeded_artifact("qwen35", vision=True)
    with closing(EMULATOR.make(BackendConfig(16, 1, 8))) as backend:
        backend.plan(build_model(artifact, backend.ops))
        held = [
            backend.tower(read_tower(artifact), 64, each).memory.weights for each in (Residency.DEVICE, Residency.HOST)
        ]
    assert held[0] == held[1] > 0


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"model_type": "clip"}, "vision.model_type must be 'qwen3_5_vision' or"),
        ({"num_position_embeddings": 24}, "num_position_embeddings must be a square"),
        ({"num_heads": 5}, "hidden_size must be a multiple of 20"),
        ({"depth": 3}, "vision/layers/2"),
        ({"patch_size": 16}, "patch_embedding"),
    ],
)
def test_a_tower_that_does_not_fit_its_config_is_refused(changes, complaint, monkeypatch):
    artifact = seeded_artifact("qwen35", vision=True)
    for key, value in changes.items():
        monkeypatch.setitem(VISION_CONFIG, key, value)
    with pytest.raises(NinferError, match=complaint):
        REFERENCE.runtime(artifact, vision=SMALL)


def test_a_model_without_a_tower_is_refused():
    with pytest.raises(NinferError, match="has no vision tower; run it with --no-vision"):
        REFERENCE.runtime(seeded_artifact("llama"), vision=SMALL)
