"""The real tower's rehearsal foresees every image."""

import numpy as np
import pytest

from ninfer_cli.artifact.synthetic import synthetic_artifact
from ninfer_cli.base.image import CHANNELS, ImageInput
from ninfer_cli.base.progress import silent
from ninfer_cli.engine.options import MAX_MERGED
from ninfer_cli.model.vision import read_tower
from ninfer_cli.ops.config import BackendConfig
from ninfer_cli.ops.cuda.runtime.workspace import Workspace
from ninfer_cli.ops.cuda.vision import CudaTower
from ninfer_cli.ops.cuda.weights.loader import WeightLoader
from tests.emulator.device import MAX_GRID
from tests.ops.cuda.support.devices import H100, DryDevice, card


@pytest.fixture(scope="module")
def weights():
    return read_tower(synthetic_artifact("qwen38-27b", layers=1, vision=True))


@pytest.mark.parametrize("card", [card(40, 64, 75), card(46, 99, 86), H100], ids=lambda card: f"sm_{card.capability}")
def test_no_image_needs_what_was_not_rehearsed(weights, card, monkeypatch):
    monkeypatch.setattr(WeightLoader, "run", lambda *arguments: None)
    device = DryDevice(card)
    tower = CudaTower(Workspace(device, BackendConfig(1, 1, 1)), weights, MAX_MERGED)
    tower.start(silent)
    for tokens in (1, 16, 17, 128, 129, MAX_MERGED):
        patches = np.zeros((1, tokens, 4, CHANNELS, 512), np.uint8)
        tower.encode(ImageInput(1, tokens, patches, (0.5,) * CHANNELS, (0.5,) * CHANNELS, b""))
    assert device.launched.keys() <= device.loaded.keys()
    assert np.all(np.array(list(device.launched.values())) <= MAX_GRID)
    assert device.allocated == tower.memory.weights
