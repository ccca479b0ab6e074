"""How layers and memory are divided among GPUs. The devices run nothing, so the model can be the 27B."""

import logging
from dataclasses import replace

import pytest

from ninfer_cli.artifact.synthetic import synthetic_artifact
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.memory import GIB
from ninfer_cli.base.progress import silent
from ninfer_cli.cli.flags.runtime import PlacementFlags
from ninfer_cli.engine.load.backends import open_factory
from ninfer_cli.engine.load.fit import fit_model
from ninfer_cli.engine.load.layer_split import apportion, split_layers
from ninfer_cli.engine.load.memory import held_bytes
from ninfer_cli.engine.options import RuntimeOptions, VisionOptions
from ninfer_cli.engine.runtime import Runtime
from ninfer_cli.gpu import cuda_device
from tests.golden.models import seeded_artifact
from tests.ops.cuda.support.devices import DryDevice, card

TWO = RuntimeOptions.of(backend="cuda", devices=(0, 1), device_profile="off")


@pytest.fixture(scope="module")
def artifact():
    return synthetic_artifact("qwen38-27b", drafters=["dflash2"], vision=True)


def with_free(gib):
    device = DryDevice(card(82, 99, 86))
    device.free_bytes = lambda: int(gib * GIB)
    return device


@pytest.fixture
def fit(artifact, monkeypatch):
    def fit(options, *gib):
        monkeypatch.setattr(cuda_device, "CudaDevice", lambda index: with_free(gib[index]))
        return fit_model(artifact, open_factory(options, artifact, silent), options, 262_144, 248_077)

    return fit


@pytest.mark.parametrize(
    ("gib", "changes", "expected"),
    [
        ((24, 24), {}, [32, 32]),
        ((24, 12), {}, [44, 20]),
        ((16, 16), {"drafter": "dflash2"}, [36, 28]),
        ((11.5, 11.5), {"vision": VisionOptions()}, [28, 36]),
        ((11.5, 11.5), {"vision": VisionOptions(overlay=True)}, [32, 32]),
        ((24, 24, 16), {"devices": (0, 0, 1)}, [16, 20, 28]),
        ((24, 0), {}, [60, 4]),
        ((24, 24), {"stage_layers": (1, 63)}, (1, 63)),
    ],
)
def test_layers_follow_the_spare_memory(artifact, gib, changes, expected):
    options = TWO.updated(**{name: value for name, value in changes.items() if name != "drafter"})
    assert split_layers(artifact, options, list(map(with_free, gib)), changes.get("drafter")) == expected


def test_every_stage_gets_a_layer():
    assert apportion(3, [1000, 1, 1]) == [1, 1, 1]
    assert apportion(9, [2, 1]) == [6, 3]


def test_two_small_cards_hold_what_one_cannot(fit):
    layout = fit(TWO, 11.5, 11.5)
    assert layout.context >= 32_768
    assert layout.backend.description == "Test card (32 layers) + Test card (32 layers)"
    assert all(0 < part.free - held_bytes(part, layout.pages) < GIB for part in layout.plan.parts)


def test_stages_on_one_card_share_its_memory(fit):
    layout = fit(TWO.updated(devices=(0, 0), prefill_chunk=1024), 23)
    assert 0 < 23 * GIB - held_bytes(layout.plan, layout.pages) < GIB


def test_a_refusal_names_the_card_that_is_short(fit):
    with pytest.raises(NinferError, match=r"GPU memory on device 1: .*\(11.5 GiB\) free; .* fewer --stage-layers"):
        fit(TWO.updated(stage_layers=(8, 56), prefill_chunk=1024, expert_residency="device"), 11.5, 11.5)


def test_two_cards_that_are_too_small_together_both_stream(fit, monkeypatch):
    monkeypatch.setattr("ninfer_cli.engine.load.backends.free_host_bytes", lambda: 32 * GIB)
    layout = fit(TWO, 7.5, 7.5)
    assert all(stage.ops.streamer.streamed_bytes for stage in layout.backend.stages)
    assert layout.context >= 32_768
    assert all(held_bytes(part, layout.pages) <= 7 * GIB for part in layout.plan.parts)


def test_a_refusal_names_the_overlay_which_then_fits(fit):
    options = TWO.updated(devices=(), prefill_chunk=1024, max_context=20_000, vision=VisionOptions())
    options = options.updated(expert_residency="device")
    with pytest.raises(NinferError, match="--vision-residency overlay frees"):
        fit(options, 18.5)
    assert fit(replace(options, vision=VisionOptions(overlay=True)), 18.5).context == 20_000


@pytest.mark.parametrize(
    ("devices", "layers", "complaint"),
    [
        ("0,", None, "--devices takes whole numbers"),
        ("0,-1", None, "--devices takes whole numbers"),
        ("0,0,0,0,0,0,0,0,0", None, "at most 8 stages"),
        ("0,0,0", None, "3 stages, but the model has only 2 layers"),
        (None, "1,1", "needs --devices"),
        ("0,1", "2,0", "a positive count for each"),
        ("0,1", "1,2", "adds up to 3, but the model has 2 layers"),
    ],
)
def test_mistakes_are_named(devices, layers, complaint):
    def start():
        placement = PlacementFlags("cpu", devices=devices, stage_layers=layers).chosen()
        Runtime(seeded_artifact("llama"), RuntimeOptions(placement), 8)

    with pytest.raises(NinferError, match=complaint):
        start()


def test_the_cpu_runs_stages_as_one(caplog):
    with caplog.at_level(logging.INFO, "ninfer"):
        Runtime(seeded_artifact("llama"), TWO.updated(backend="cpu"), 8).close()
    assert "run as one" in caplog.text
