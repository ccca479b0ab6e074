"""The mma GEMM with INT8 activations, against float64."""

from dataclasses import replace

import numpy as np
import pytest

from ninfer_cli.artifact.quant.formats import BF16, Q4, Q5, T2
from ninfer_cli.artifact.quant.transforms import ROTATION_BLOCK, Rotation
from ninfer_cli.artifact.synthetic.random_rows import random_rows
from ninfer_cli.ops.cuda.weights.decoders import CODE_BITS
from ninfer_cli.ops.protocol import Role
from tests.ops.cuda.support.devices import H100, DryDevice, card
from tests.ops.cuda.support.hadamard import had
from tests.ops.cuda.support.layer import INT8_ROUNDINGS, Layer, matrices, product
from tests.ops.cuda.support.probe import Probe, prompt
from tests.ops.cuda.support.weights import bf16_matrix, from_planes

ROWS, COLUMNS, TILE = 48, 1280, 64
TOKENS = 19


@pytest.fixture
def device(hardware):
    device = hardware.open(2, 99)
    if not device.card.has_bf16:
        pytest.skip("this card has no INT8 GEMM")
    return device


def any_matrix(format, rows, columns, random):
    return from_planes(format, (rows, columns), random_rows(format, rows, columns, columns**-0.5, random))


def added(device, weights, rows):
    probe = Probe(device, len(rows), mlp_a8_decode=True)
    ops = probe.ops
    table, down = ops.matrix(bf16_matrix(np.zeros((1, ROWS)))), ops.matrix(weights, role=Role.DENSE_MLP)
    norm = ops.norm(np.ones(ROWS, np.float32), 1.0)

    def forward(batch):
        hidden = ops.embed(batch, table, norm)
        hidden = ops.add_linear(hidden, *probe.feed(hidden, COLUMNS), down, norm)
        probe.keep_residual(hidden)
        return hidden

    probe.start(forward, table)
    (residual,) = probe.run(prompt([0] * len(rows)), rows)
    assert "inputs_int8" in device.names
    return residual


def whole_bytes(random):
    """Rows that 8 bits hold exactly, with another scale in each tile."""
    codes = random.integers(-127, 128, (TOKENS, COLUMNS // TILE, TILE))
    codes[:, :, 5] = -127
    return (codes * 2.0 ** random.integers(-3, 3, (*codes.shape[:2], 1))).reshape(TOKENS, COLUMNS)


@pytest.mark.slow
@pytest.mark.parametrize("format", CODE_BITS, ids=lambda format: format.name)
def test_bytes_are_multiplied_exactly(device, format):
    random = np.random.default_rng(0)
    weights, rows = any_matrix(format, ROWS, COLUMNS, random), whole_bytes(random)
    product(rows, weights.decode(), 0).check(added(device, weights, rows))


def test_a_nan_spoils_its_token_and_no_other(device):
    rows = whole_bytes(np.random.default_rng(0))
    rows[3, 700], rows[7, 9], rows[8] = np.nan, np.inf, 0
    residual = added(device, *matrices(COLUMNS, (Q4, ROWS)), rows)
    assert np.flatnonzero(~np.isfinite(residual).all(axis=1)).tolist() == [3, 7]
    assert not np.isfinite(residual[[3, 7]]).any()
    assert not residual[8].any()


@pytest.mark.slow
def test_an_mlp_keeps_16_bits_up_to_16_tokens(device):
    layer = Layer(
        device,
        *matrices(136, (Q5, 208)),
        fused=matrices(208, (BF16, 3), (Q4, 152), (Q5, 40)),
        gated=matrices(208, (Q4, 136), (Q4, 136)),
        role=Role.DENSE_MLP,
        sizes=(1e15, 1, 1e-12, 0),
        mlp_a8_decode=True,
    )
    layer.check(16)
    assert "inputs_int8" not in device.names
    for tokens in (17, 65):
        layer.check(tokens, INT8_ROUNDINGS)
    assert "inputs_int8" in device.names


@pytest.mark.slow
def test_a_rotation_rounds_its_own_output_and_keeps_bf16_for_unquantised_rows(device):
    random, width = np.random.default_rng(0), 2 * ROTATION_BLOCK
    rotation = Rotation.of(random.choice(np.float32([-1, 1]), width))
    residual = random.choice([-1.0, 1.0], (TOKENS, width))
    parts = [replace(any_matrix(format, ROWS, width, random), transform=rotation) for format in (BF16, T2)]
    probe = Probe(device, TOKENS, prefill_a8=True)
    ops = probe.ops
    table, fused = ops.matrix(bf16_matrix(residual)), ops.matrix(parts[0], *[parts[1]] * 9)
    norm = ops.norm(np.ones(width, np.float32), 0)

    def forward(batch):
        hidden = ops.embed(batch, table, norm)
        probe.keep(*ops.linear(hidden, fused)[:2])
        return hidden

    probe.start(forward, table)
    results = [probe.run(prompt(range(tokens))) for tokens in (1, 7, 16, TOKENS)]
    assert "inputs_int8" not in device.names
    for outputs in results:
        rotated = had(residual[: len(outputs[0])] * rotation.signs)
        for part, output, roundings in zip(parts, outputs, (1, INT8_ROUNDINGS), strict=True):
            product(rotated, part.stored.decode(), roundings).rounded().check(output)
    for outputs in results[:2]:
        np.testing.assert_array_equal(outputs[1], results[2][1][: len(outputs[1])])


def test_which_matrices_take_int8_activations():
    random = np.random.default_rng(0)
    ternary, plain, unquantised = (any_matrix(format, 16, 128, random) for format in (T2, Q4, BF16))

    def fewest_tokens(parameter, on=H100, role=Role.OTHER, **limits):
        return Probe(DryDevice(on), 1, **limits).ops.matrix(parameter, role=role).int8_min_tokens

    assert fewest_tokens(ternary, prefill_a8=None) is None
    assert fewest_tokens(replace(ternary, allows_a8=True), prefill_a8=None) == 1
    assert fewest_tokens(replace(ternary, allows_a8=True), prefill_a8=False) is None
    assert fewest_tokens(replace(ternary, allows_a8=None), prefill_a8=None, fast_int8=True) is None
    assert fewest_tokens(ternary, prefill_a8=True) == 1
    assert fewest_tokens(ternary, card(40, 64, 75), prefill_a8=True) is None
    assert fewest_tokens(plain, prefill_a8=True, mlp_a8_decode=True) is None
    assert fewest_tokens(plain, role=Role.DENSE_MLP) is None
    assert fewest_tokens(plain, role=Role.DENSE_MLP, mlp_a8_decode=True) == 17
    assert fewest_tokens(unquantised, role=Role.DENSE_MLP, mlp_a8_decode=True) is None
