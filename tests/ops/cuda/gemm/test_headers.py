"""Pipeline stages of every length, for a format in which four tiles share a header."""

import pytest

from ninfer_cli.artifact.quant.formats import FORMATS
from ninfer_cli.ops.cuda.gemm.configs import wgmma
from ninfer_cli.ops.cuda.gemm.configs.select import GemmOperation
from ninfer_cli.ops.cuda.gemm.tiling import TileConfig, plan_mma
from tests.ops.cuda.support.layer import Layer, matrices

pytestmark = pytest.mark.slow

EXACT = FORMATS["gguf_iq4_xs"]
COLUMNS, ROWS, TOKENS = 7 * 256, 192, 16


def check(device, monkeypatch, plan):
    monkeypatch.setattr(GemmOperation, "candidates", lambda self, card, bucket: {"only": plan(card, self.shape)})
    Layer(device, *matrices(COLUMNS, (EXACT, ROWS))).check(TOKENS)


@pytest.mark.parametrize(("warps_k", "warp_tiles", "split_k"), [(1, 1, 3), (1, 2, 3), (4, 2, 1)])
def test_mma(hardware, monkeypatch, warps_k, warp_tiles, split_k):
    config = TileConfig(2, warps_k, 1, warp_tiles, 1, TOKENS, split_k)
    check(hardware.open(), monkeypatch, lambda card, shape: plan_mma(card, shape, config))


@pytest.mark.parametrize("stage_tiles", [1, 4])
def test_wgmma(hardware, monkeypatch, stage_tiles):
    device, config = hardware.open(4, 227, 90), wgmma.WgmmaConfig(32, 2, stage_tiles)
    if not device.card.capability == device.card.tier == 90:
        pytest.skip("wgmma is Hopper's")
    check(device, monkeypatch, lambda card, shape: wgmma._plan(card, shape, config, 3))
