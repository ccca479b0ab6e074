"""GEMMs, SwiGLU, residual adds and the norms between them, against float64."""

from dataclasses import replace

import numpy as np
import pytest

from ninfer_cli.artifact.quant.formats import BF16, Q4, Q5, Q6, Q8
from ninfer_cli.ops.cuda.gemm.configs.select import CUBLAS, FP16_CUBLAS_ABOVE, GemmOperation
from ninfer_cli.ops.cuda.gemm.tiling import STORE_BRANCH
from ninfer_cli.ops.cuda.weights.layout import stack
from tests.ops.cuda.support.devices import H100, DryDevice
from tests.ops.cuda.support.layer import FP8_ROUNDINGS, Layer, matrices, product
from tests.ops.cuda.support.probe import EDGES, LIBRARY_TOKENS, Probe, prompt
from tests.ops.cuda.support.rounding import to_bf16
from tests.ops.cuda.support.weights import bf16_matrix, joined


def small_layer(device, gated=None, **options):
    """Its widths are no multiples of 64, nor its heights of 16."""
    return Layer(
        device,
        *matrices(136, (Q5, 208)),
        fused=matrices(208, (BF16, 3), (Q4, 152), (Q5, 40)),
        gated=gated or matrices(208, (Q4, 136), (Q4, 136)),
        head=matrices(208, (Q6, 77))[0],
        **options,
    )


@pytest.mark.slow
@pytest.mark.parametrize("tier", [89, 100, 90], ids=["int8", "fp8", "fp8 scaled by cuBLAS"])
def test_a_long_prompt_as_w8a8(hardware, tier):
    device = hardware.open()
    device.card = replace(device.card, tier=min(tier, device.card.tier) if hardware.real else tier)
    layer = small_layer(device, sizes=(1, 2.0**-12, 2.0**12), prefill_a8=True)
    layer.check(LIBRARY_TOKENS)
    layer.check(3)


@pytest.mark.slow
def test_a_w8a8_branch_replaces_what_its_buffer_held(hardware):
    """On Hopper, cuBLAS itself stores it."""
    [weights], probe = matrices(64, (Q4, 32)), Probe(hardware.open(4, 227, 90), LIBRARY_TOKENS, prefill_a8=True)
    ops, rows = probe.ops, to_bf16(np.random.default_rng(0).standard_normal((LIBRARY_TOKENS, 64)))
    table, matrix = ops.matrix(bf16_matrix(np.full((1, 32), 100))), ops.matrix(weights)
    norm = ops.norm(np.ones(32, np.float32), 0)

    def forward(batch):
        hidden = ops.embed(batch, table, norm)
        ops.gemms.multiply(*probe.feed(hidden, 64), matrix, STORE_BRANCH, hidden.residual)
        probe.keep_residual(hidden)
        return hidden

    probe.start(forward, table)
    product(rows, weights.decode(), FP8_ROUNDINGS).check(*probe.run(prompt([0] * LIBRARY_TOKENS), rows))


def test_8_bits_are_for_matrices_whose_every_parameter_allows_them_unless_asked():
    strict, other = matrices(64, (Q4, 16), (Q4, 32))
    lenient = replace(other, allows_a8=True)
    for wish, expected in (None, [False, True, False]), (True, [True] * 3), (False, [False] * 3):
        ops = Probe(DryDevice(H100), 1, prefill_a8=wish).ops
        assert [ops.matrix(*group).w8a8 for group in ([strict], [lenient], [strict, lenient])] == expected


def test_a_card_with_fast_int8_decides_only_what_flag_and_file_leave_open():
    strict, other = matrices(64, (Q4, 16), (Q4, 32))
    open_ = replace(other, allows_a8=None)
    for wish, fast, expected in (None, True, [True, False]), (None, False, [False] * 2), (False, True, [False] * 2):
        ops = Probe(DryDevice(H100), 1, prefill_a8=wish, fast_int8=fast).ops
        assert [ops.matrix(*group).w8a8 for group in ([open_], [strict, open_])] == expected


@pytest.mark.slow
def test_m_around_every_bucket_edge(hardware):
    layer = small_layer(hardware.open())
    for edge in EDGES:
        layer.check(edge)
        layer.check(edge + 1)


def test_the_norm_of_huge_tiny_and_empty_residuals(hardware):
    layer = small_layer(hardware.open(), sizes=(1e15, 3e4, 1, 1e-3, 1e-12, 0))
    for tokens in (*[1] * 12, 16, 64, LIBRARY_TOKENS):
        layer.check(tokens)


@pytest.mark.slow
def test_cublas_on_fp16_keeps_the_range_of_bf16(hardware):
    device = hardware.open(4, 64, capability=75)
    if device.card.has_bf16:
        pytest.skip("this card gives cuBLAS bf16")
    layer = small_layer(device, sizes=(1e15, 3e4, 1, 1e-12, 0))
    layer.check(FP16_CUBLAS_ABOVE)
    assert device.gemms == 0
    layer.check(FP16_CUBLAS_ABOVE + 1)
    assert device.gemms >= 3


def test_gate_and_up_in_different_formats(hardware):
    layer = small_layer(hardware.open(), gated=matrices(208, (Q4, 136), (Q8, 136)))
    for tokens in (1, 64, LIBRARY_TOKENS):
        layer.check(tokens)


def test_gate_and_up_cut_from_shared_tensors(hardware):
    first, second = matrices(208, (Q4, 64), (Q4, 208))
    gate = joined(208, (first, 0, 32 * 208), (second, 104 * 208, 208 * 208))
    up = joined(208, (first, 32 * 208, 64 * 208), (second, 0, 104 * 208))
    layer = small_layer(hardware.open(), gated=[gate, up])
    for tokens in (1, 64, LIBRARY_TOKENS):
        layer.check(tokens)


def test_every_format_in_one_matrix(hardware):
    fused = matrices(208, (Q8, 20), (Q4, 200), (BF16, 5), (Q6, 33), (Q5, 16))
    layer = Layer(hardware.open(), *matrices(136, (Q5, 208)), fused=fused)
    for tokens in (1, 9, 33, LIBRARY_TOKENS):
        layer.check(tokens)


@pytest.mark.parametrize(("sm_count", "shared_kib"), [(1, 99), (132, 227)])
def test_a_large_k_wraps_the_pipeline_and_takes_split_k(hardware, sm_count, shared_kib):
    layer = Layer(hardware.open(sm_count, shared_kib), *matrices(9000, (Q5, 80)))
    for tokens in (1, 7, 17, 65, 17, LIBRARY_TOKENS):
        layer.check(tokens)


def test_the_fused_norm_with_split_k(hardware):
    gated = matrices(3344, (Q4, 24), (Q4, 24))
    layer = Layer(hardware.open(36, 99), *matrices(8, (Q8, 3344)), gated=gated, sizes=(100, 1, 0.01))
    for tokens in (1, 33, LIBRARY_TOKENS):
        layer.check(tokens)


def test_the_mma_kernel_may_read_a_residual_that_cublas_has_read(hardware):
    """So an MoE router may take cuBLAS while its experts do not."""
    device, fused = hardware.open(), matrices(208, (Q4, 48))
    table = {GemmOperation(stack(fused).shape).key: [(64, CUBLAS)]}
    gated = matrices(208, (Q4, 136), (Q4, 136))
    Layer(device, *matrices(136, (Q5, 208)), fused=fused, gated=gated, sizes=(30,), dispatch=table).check(64)
    assert device.gemms == 1


def test_a_matrix_that_is_dequantised_in_several_ranges(hardware, monkeypatch):
    monkeypatch.setattr("ninfer_cli.ops.cuda.gemm.launch.DEQUANTISED_BYTES_PER_TOKEN", 48)
    device = hardware.open()
    layer = small_layer(device)
    layer.check(LIBRARY_TOKENS)
    assert device.gemms > 6


@pytest.mark.gpu
@pytest.mark.parametrize("hardware", ["gpu"], indirect=True)
def test_matrices_that_fill_a_gpu(hardware):
    fused = matrices(1024, (BF16, 48), (Q4, 4096), (Q5, 5120))
    gated = matrices(1024, (Q4, 4352), (Q4, 4352))
    layer = Layer(hardware.open(), *matrices(6144, (Q5, 1024)), fused=fused, gated=gated)
    for tokens in (1, 16, 65, LIBRARY_TOKENS):
        layer.check(tokens)
