"""Projections on wgmma, against float64."""

from dataclasses import replace

import pytest

from ninfer_cli.artifact.quant.formats import BF16, Q4, Q5, Q6, Q8
from ninfer_cli.ops.cuda.gemm.configs import select as projection_routes
from ninfer_cli.ops.cuda.gemm.configs import wgmma as hopper_routes
from ninfer_cli.ops.cuda.gemm.configs.select import GemmOperation, shrink_tile_m
from ninfer_cli.ops.cuda.gemm.configs.wgmma import FORMS, hopper_tilings
from ninfer_cli.ops.cuda.runtime.dispatch import Dispatcher
from ninfer_cli.ops.cuda.weights.layout import MatrixShape, Segment
from tests.ops.cuda.support.devices import H100
from tests.ops.cuda.support.layer import Layer, matrices

MAX_EXACT_TOKENS = 64
"""Wider blocks round each weight to bf16, as the library's route does."""
WIDTH, INNER = 256, 2304
"""The second takes every ring round."""


@pytest.fixture
def hopper(hardware, monkeypatch):
    """A device on which even these small matrices take the route."""
    device = hardware.open(4, 227, 90)
    if not device.card.capability == device.card.tier == 90:
        pytest.skip("wgmma is Hopper's")
    monkeypatch.setattr(hopper_routes, "MIN_WEIGHTS", 0)
    monkeypatch.setattr(projection_routes, "HOPPER_FROM", 0)
    monkeypatch.setattr(projection_routes, "_hopper", projection_routes._hopper.__wrapped__)
    return device


def only(monkeypatch, form, splits):
    monkeypatch.setattr(hopper_routes, "FORMS", [form])
    monkeypatch.setattr(hopper_routes, "SPLIT_TILES", 1)
    monkeypatch.setattr(projection_routes, "hopper_cycles", lambda card, tiling, tokens: abs(tiling.splits - splits))


def check(layer, form, tokens):
    layer.check(tokens, roundings=int(form.tokens > MAX_EXACT_TOKENS))


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS, ids=lambda form: "-".join(map(str, form)))
def test_every_form_goes_round_its_ring(hopper, monkeypatch, form):
    only(monkeypatch, form, 1)
    check(Layer(hopper, *matrices(INNER, (Q5, 80))), form, form.tokens - 3)
    assert "gemm_wgmma" in hopper.names
    assert "gemm_mma" not in hopper.names


@pytest.mark.slow
@pytest.mark.parametrize(
    ("most", "tokens", "narrowed"),
    [(96, 141, 80), (128, 99, 112), (192, 130, 144), (256, 258, 144), (256, 290, 160), (256, 386, 224)],
)
def test_blocks_shrink_to_the_tokens(hopper, monkeypatch, most, tokens, narrowed):
    form = next(form for form in FORMS if form.tokens == most)
    only(monkeypatch, form, 1)
    check(Layer(hopper, *matrices(INNER // 4, (Q5, 80))), form, tokens)
    widths = {dict(kernel.parameters)["TILE_M"] for kernel in hopper.kernels if kernel.name == "gemm_wgmma"}
    assert widths == {narrowed}


@pytest.mark.slow
@pytest.mark.parametrize(("tokens", "splits"), [(64, 1), (128, 3)])
def test_every_store_and_mixed_formats(hopper, monkeypatch, tokens, splits):
    """The last block of tokens is short, and so are the last blocks of rows. Only the first input is not arranged."""
    form = next(form for form in FORMS if form.tokens == tokens)
    only(monkeypatch, form, splits)
    layer = Layer(
        hopper,
        *matrices(INNER // 4, (Q5, WIDTH)),
        fused=matrices(WIDTH, (BF16, 3), (Q4, 152), (Q8, 40)),
        gated=matrices(WIDTH, (Q4, 136), (Q4, 136)),
        sizes=(1e15, 1, 1e-12, 0),
    )
    check(layer, form, 2 * tokens - 5)
    assert ("gemm_splitk_reduce" in hopper.names) == (splits > 1)
    assert "gemm_mma" not in hopper.names


def test_only_large_matrices_on_hopper_take_it():
    large, small, ragged = (MatrixShape(columns, (Segment(Q6, 320),)) for columns in (6144, 1024, 6144 + 8))
    assert hopper_tilings(H100, large, 64)
    assert not hopper_tilings(H100, large, 16), "drafts must give the bits of a single token"
    assert not hopper_tilings(H100, small, 64)
    assert not hopper_tilings(H100, ragged, 64)
    assert not hopper_tilings(replace(H100, tier=86), large, 64)
    assert not hopper_tilings(replace(H100, capability=100, tier=100), large, 64)


def test_the_widest_buckets_take_the_blocks_that_an_h100_ran_fastest():
    swiglu = GemmOperation(MatrixShape(5120, (Segment(Q4, 2176),), paired=True))
    defaults = {bucket: next(iter(swiglu.candidates(H100, bucket).values())) for bucket in (512, 1024)}
    assert defaults[512].name == "wgmma-n256-g3-t2-b1-s1"
    assert defaults[1024].name == "wgmma-n256-g2-t2-b1-s1"
    assert shrink_tile_m(H100, defaults[1024], 896).form.tokens == 224


def test_a_profile_can_give_1024_tokens_to_cublas_and_leave_513_with_wgmma():
    down = GemmOperation(MatrixShape(17408, (Segment(Q5, 320),)))
    dispatcher = Dispatcher(H100, {down.key: [(768, ""), (1024, "cublas")]})
    assert dispatcher.pick(down, 513).name.startswith("wgmma")
    assert dispatcher.pick(down, 1024) is None
