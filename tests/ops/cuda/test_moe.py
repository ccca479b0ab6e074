"""An MoE layer as GEMVs and as grouped GEMMs, against float64."""

import numpy as np
import pytest

from ninfer_cli.artifact.quant.formats import BF16, FORMATS, Q4, Q5, Q8
from ninfer_cli.base.errors import NinferError
from ninfer_cli.gpu.tiers import HOPPER
from ninfer_cli.ops.cuda.moe.configs import GEMV
from ninfer_cli.ops.cuda.runtime.dispatch import LAST_BUCKET
from ninfer_cli.ops.protocol import Expert, Moe
from tests.ops.cuda.support.devices import DryDevice, card
from tests.ops.cuda.support.probe import Probe, prompt
from tests.ops.cuda.support.rounding import assert_within, scatter, to_bf16
from tests.ops.cuda.support.weights import bf16_matrix, random_matrix

WIDTH, INNER, SHARED_INNER = 128, 72, 128
EXPERTS, TOP = 37, 3
KINDS = 96
"""The number of different tokens."""


def moe_of(router, top_k=TOP, formats=(Q4, Q4, Q5), shared=(Q8, Q8, Q8), inners=(INNER, SHARED_INNER)):
    random, width = np.random.default_rng(0), router.shape[1]

    def expert(inner, gate, up, down):
        shapes = (gate, inner, width), (up, inner, width), (down, width, inner)
        return Expert(*(random_matrix(*shape, random) for shape in shapes))

    experts = [expert(inners[0], *formats) for _ in router]
    if not shared:
        return Moe(bf16_matrix(router), experts, top_k)
    shared_score = random_matrix(BF16, 1, width, random)
    return Moe(bf16_matrix(router), experts, top_k, expert(inners[1], *shared), shared_score)


def exact_router(experts=EXPERTS, width=WIDTH):
    """With inputs of ±1 its scores are multiples of a quarter: exact on any backend, and often tied."""
    return np.random.default_rng(1).integers(-1, 2, (experts, width)) / 4


def run(device, moe, widths, configs=None):
    """The inputs, and for each width the residual after the layer. The norm leaves the inputs as they are."""
    columns = moe.router.shape[1]
    inputs = np.random.default_rng(2).choice([-1.0, 1.0], (KINDS, columns))
    probe = Probe(device, max(widths), dispatch=configs)
    ops = probe.ops
    table, norm, layer = (
        ops.matrix(bf16_matrix(inputs)),
        ops.norm(np.ones(columns, np.float32), 0),
        ops.moe_layer(moe),
    )

    def forward(batch):
        hidden = ops.add_moe(ops.embed(batch, table, norm), layer, norm)
        probe.keep_residual(hidden)
        return hidden

    probe.start(forward, table)
    return inputs, [probe.run(prompt(np.arange(width) % KINDS))[0] for width in widths]


def expected(moe, x):
    """One token's residual, and the sum of the squares of the terms that may be rounded on the way."""
    scores = moe.router.decode().astype(np.float64) @ x
    chosen = sorted(range(len(scores)), key=lambda expert: (-scores[expert], expert))[: moe.top_k]
    weights = np.exp(scores[chosen]) / np.exp(scores[chosen]).sum()
    shared = [(1 / (1 + np.exp(-moe.shared_score.decode()[0] @ x)), moe.shared)] if moe.shared else []
    total, squares = x.copy(), 0
    for weight, expert in [
        *zip(weights, [moe.experts[at] for at in chosen], strict=True),
        *shared,
    ]:
        gate, up, down = (matrix.decode().astype(np.float64) for matrix in expert)
        inner = gate @ x / (1 + np.exp(-gate @ x)) * (up @ x)
        total += weight * down @ inner
        squares += weight**2 * (4 * down**2 @ inner**2 + (down @ inner) ** 2)
    return total, squares


def check(device, moe, widths, configs=None):
    inputs, residuals = run(device, moe, widths, configs)
    wanted, squares = map(np.array, zip(*(expected(moe, x) for x in inputs), strict=True))
    for residual in residuals:
        kinds = np.arange(len(residual)) % KINDS
        assert_within(residual, wanted[kinds], scatter(squares[kinds]))
    return residuals


def test_gemv_and_grouped_with_tied_scores_and_a_count_that_is_no_power_of_two(hardware):
    residuals = check(hardware.open(), moe_of(exact_router()), [1, 2, 9, 16, 17, 32])
    for fewer in residuals[:3]:
        np.testing.assert_array_equal(fewer, residuals[3][: len(fewer)])


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [{"shared": None}, {"formats": (Q4, Q5, Q5)}, {"shared": (Q8, Q4, Q8)}],
    ids=["no shared expert", "gate and up differ", "the shared gate and up differ"],
)
def test_other_kinds_of_layer(hardware, changes):
    check(hardware.open(), moe_of(exact_router(), **changes), [1, 9, 32])


@pytest.mark.slow
def test_experts_whose_tiles_share_headers(hardware):
    """Five super-blocks divide unevenly among a GEMV's warps, and a grouped GEMM's stage is half of one."""
    exact = (FORMATS["gguf_iq4_xs"], FORMATS["gguf_iq4_xs"], FORMATS["gguf_q3_k"])
    check(hardware.open(), moe_of(exact_router(4, 1280), 2, exact, exact, (256, 512)), [1, 17])


@pytest.mark.slow
def test_a_shared_expert_of_the_same_shape_joins_the_groups(hardware):
    device = hardware.open(shared_kib=99)
    check(device, moe_of(exact_router(), inners=(INNER, INNER)), [17, 70])
    assert all(dict(kernel.parameters)["HAS_SHARED"] for kernel in device.kernels if kernel.name == "gemm_grouped")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("formats", "shared", "inner", "widths"),
    [((Q4, Q4, Q5), (Q8, Q8, Q8), 128, [17, 60, 150]), ((FORMATS["gguf_iq4_xs"],) * 3, None, 256, [50, 70])],
    ids=["shared", "headers"],
)
def test_wgmma_with_groups_of_several_widths(hardware, formats, shared, inner, widths):
    device = hardware.open(sm_count=3, shared_kib=227, capability=90)
    if not device.card.capability == device.card.tier == HOPPER:
        pytest.skip("needs a Hopper")
    router = exact_router(9, 256)
    router[4:7] = router[3]
    check(device, moe_of(router, 2, formats, shared, (inner, inner)), widths + [700] * hardware.real)
    assert "gemm_grouped_wgmma" in device.names
    assert "gemm_grouped" not in device.names


def test_more_pairs_than_a_grid_has_rows():
    device = DryDevice(card(4, 99))
    probe = Probe(device, 2**15)
    table, norm = probe.ops.matrix(bf16_matrix(np.ones((KINDS, WIDTH)))), probe.ops.norm(np.ones(WIDTH, np.float32), 0)
    layer = probe.ops.moe_layer(moe_of(exact_router(), formats=(Q4, Q5, Q5)))
    probe.start(lambda batch: probe.ops.add_moe(probe.ops.embed(batch, table, norm), layer, norm), table)
    probe.run(prompt([0] * 2**15))
    assert max(rows for _, rows, _ in device.launched.values()) == 65_535


@pytest.mark.slow
def test_groups_of_every_size_and_experts_that_nobody_chose(hardware):
    router = exact_router()
    router[5:30] = router[4]  # Of these, only the first three can be chosen.
    check(hardware.open(), moe_of(router), [150, 600] if hardware.real else [150])


@pytest.mark.gpu
@pytest.mark.parametrize("hardware", ["gpu"], indirect=True)
def test_288_experts_by_every_candidate(hardware):
    moe = moe_of(exact_router(288), top_k=8)
    operation = Probe(DryDevice(card(4, 99)), 1).ops.moe_layer(moe)._operation
    for name in operation.candidates(hardware.open().card, 64):
        check(hardware.open(), moe, [64], {operation.key: [(LAST_BUCKET, name)]})
    assert name == GEMV


@pytest.mark.parametrize("value", [np.nan, -np.nan])
def test_a_nan_score_gives_nan_and_no_bad_index(hardware, value):
    router = to_bf16(exact_router())
    router[20, 3] = value
    _, residuals = run(hardware.open(), moe_of(router), [1, 32])
    assert all(np.isnan(residual).all() for residual in residuals)


def test_what_the_gpu_cannot_run_is_refused():
    with pytest.raises(NinferError, match=r"32 of 37 experts.*--backend cpu"):
        Probe(DryDevice(card(4, 99)), 1).ops.moe_layer(moe_of(exact_router(), top_k=32))
