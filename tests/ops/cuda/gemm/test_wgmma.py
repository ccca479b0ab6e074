"""The wgmma GEMM, against float64."""

from dataclasses import replace

import pytest

from ninfer_cli.artifact.quant.formats import BF16, Q4, Q5, Q6, Q8
from ninfer_cli.ops.cuda.gemm.configs import select, wgmma
from ninfer_cli.ops.cuda.gemm.configs.select import GemmOperation, shrink_tile_m
from ninfer_cli.ops.cuda.gemm.configs.wgmma import TILE_CONFIGS, wgmma_plans
from ninfer_cli.ops.cuda.runtime.dispatch import Dispatcher
from ninfer_cli.ops.cuda.weights.layout import MatrixShape, Segment
from tests.ops.cuda.support.devices import H100
from tests.ops.cuda.support.layer import Layer, matrices

MAX_EXACT_TOKENS = 64
"""A larger `tile_m` rounds each weight to bf16, as dequantise + cuBLAS does."""
WIDTH, INNER = 256, 2304
"""`INNER` is long enough to wrap every pipeline."""


@pytest.fixture
def hopper(hardware, monkeypatch):
    """A device on which even these small matrices take wgmma."""
    device = hardware.open(4, 227, 90)
    if not device.card.capability == device.card.tier == 90:
        pytest.skip("wgmma is Hopper's")
    monkeypatch.setattr(wgmma, "MIN_WEIGHTS", 0)
    monkeypatch.setattr(select, "WGMMA_FROM", 0)
    monkeypatch.setattr(select, "_wgmma_candidates", select._wgmma_candidates.__wrapped__)
    return device


def force_config(monkeypatch, config, split_k):
    monkeypatch.setattr(wgmma, "TILE_CONFIGS", [config])
    monkeypatch.setattr(wgmma, "MIN_SPLIT_TILES", 1)
    monkeypatch.setattr(select, "wgmma_cycles", lambda card, plan, tokens: abs(plan.split_k - split_k))


def check(layer, config, tokens):
    layer.check(tokens, roundings=int(config.tile_m > MAX_EXACT_TOKENS))


@pytest.mark.slow
@pytest.mark.parametrize("config", TILE_CONFIGS, ids=lambda config: "-".join(map(str, config)))
def test_every_config_wraps_its_pipeline(hopper, monkeypatch, config):
    force_config(monkeypatch, config, 1)
    check(Layer(hopper, *matrices(INNER, (Q5, 80))), config, config.tile_m - 3)
    assert "gemm_wgmma" in hopper.names
    assert "gemm_mma" not in hopper.names


@pytest.mark.slow
@pytest.mark.parametrize(
    ("most", "tokens", "shrunk"),
    [(96, 141, 80), (128, 99, 112), (192, 130, 144), (256, 258, 144), (256, 290, 160), (256, 386, 224)],
)
def test_tile_m_shrinks_to_the_tokens(hopper, monkeypatch, most, tokens, shrunk):
    config = next(config for config in TILE_CONFIGS if config.tile_m == most)
    force_config(monkeypatch, config, 1)
    check(Layer(hopper, *matrices(INNER // 4, (Q5, 80))), config, tokens)
    widths = {dict(kernel.parameters)["TILE_M"] for kernel in hopper.kernels if kernel.name == "gemm_wgmma"}
    assert widths == {shrunk}


@pytest.mark.slow
@pytest.mark.parametrize(("tokens", "split_k"), [(64, 1), (128, 3)])
def test_every_store_and_mixed_formats(hopper, monkeypatch, tokens, split_k):
    """The last block of tokens is short, and so are the last blocks of rows. Only the first input is unswizzled."""
    config = next(config for config in TILE_CONFIGS if config.tile_m == tokens)
    force_config(monkeypatch, config, split_k)
    layer = Layer(
        hopper,
        *matrices(INNER // 4, (Q5, WIDTH)),
        fused=matrices(WIDTH, (BF16, 3), (Q4, 152), (Q8, 40)),
        gated=matrices(WIDTH, (Q4, 136), (Q4, 136)),
        sizes=(1e15, 1, 1e-12, 0),
    )
    check(layer, config, 2 * tokens - 5)
    assert ("gemm_splitk_reduce" in hopper.names) == (split_k > 1)
    assert "gemm_mma" not in hopper.names


def test_only_large_matrices_on_hopper_take_it():
    large, small, ragged = (MatrixShape(columns, (Segment(Q6, 320),)) for columns in (6144, 1024, 6144 + 8))
    assert wgmma_plans(H100, large, 64)
    assert not wgmma_plans(H100, large, 16), "drafts must give the bits of a single token"
    assert not wgmma_plans(H100, small, 64)
    assert not wgmma_plans(H100, ragged, 64)
    assert not wgmma_plans(replace(H100, tier=86), large, 64)
    assert not wgmma_plans(replace(H100, capability=100, tier=100), large, 64)


def test_the_largest_buckets_take_the_configs_that_an_h100_ran_fastest():
    swiglu = GemmOperation(MatrixShape(5120, (Segment(Q4, 2176),), paired=True))
    defaults = {bucket: next(iter(swiglu.candidates(H100, bucket).values())) for bucket in (512, 1024)}
    assert defaults[512].name == "wgmma-n256-g3-t2-b1-s1"
    assert defaults[1024].name == "wgmma-n256-g2-t2-b1-s1"
    assert shrink_tile_m(H100, defaults[1024], 896).config.tile_m == 224


def test_a_profile_can_give_1024_tokens_to_cublas_and_leave_513_with_wgmma():
    down = GemmOperation(MatrixShape(17408, (Segment(Q5, 320),)))
    dispatcher = Dispatcher(H100, {down.key: [(768, ""), (1024, "cublas")]})
    assert dispatcher.pick(down, 513).name.startswith("wgmma")
    assert dispatcher.pick(down, 1024) is None
