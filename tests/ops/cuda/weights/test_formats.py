"""Each kernel that reads a matrix gives every stored value exactly. Tokens are one-hot, so nothing is summed."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ninfer_cli.artifact.quant.formats import BF16, FP16, FP32, Q4, Q5, Q6, Q8
from ninfer_cli.base.errors import NinferError
from ninfer_cli.ops.cuda.weights import loader
from tests.ops.cuda.support.devices import DryDevice, card
from tests.ops.cuda.support.probe import LIBRARY_TOKENS, Probe, prompt
from tests.ops.cuda.support.rounding import as_library_weights, as_weights, to_bf16
from tests.ops.cuda.support.weights import bf16_matrix, every_code, from_planes, joined, random_matrix

ROWS, COLUMNS = 216, 208
"""Half a strip of rows is left over, and a quarter of a tile of columns."""
NARROW = 64


def assert_read_exactly(device, parameter, expected):
    probe = Probe(device, LIBRARY_TOKENS)
    ops = probe.ops
    matrix, one_hot = ops.matrix(parameter), ops.matrix(bf16_matrix(np.eye(ROWS, COLUMNS)))
    norm = ops.norm(np.full(COLUMNS, COLUMNS**-0.5, np.float32), 1e-12)

    def forward(batch):
        probe.keep_residual(ops.embed(batch, matrix, norm))
        hidden = ops.embed(batch, one_hot, norm)
        probe.keep(*ops.linear(hidden, matrix))
        return hidden

    probe.start(forward, matrix)
    columns = np.eye(ROWS, COLUMNS, dtype=np.float32) @ expected.T
    for ids in np.arange(4 * NARROW).reshape(-1, NARROW) % ROWS:
        _, projected, logits = probe.run(prompt(ids), logits=True)
        assert_array_equal(projected, to_bf16(columns[ids]))
        assert_array_equal(logits, columns[ids])
    assert device.gemms == 0

    ids = np.arange(LIBRARY_TOKENS) % ROWS
    embedded, projected = probe.run(prompt(ids))
    assert device.gemms > 0
    assert_array_equal(embedded, expected[ids])
    rounded = np.eye(ROWS, COLUMNS, dtype=np.float32) @ as_library_weights(expected, device.card).T
    assert_array_equal(projected, to_bf16(rounded[ids]))


@pytest.mark.parametrize("format", [Q4, Q5, Q6, Q8], ids=lambda format: format.name)
def test_every_code_under_every_kind_of_scale(hardware, format):
    parameter = every_code(format, ROWS, COLUMNS, np.random.default_rng(0))
    assert_read_exactly(hardware.open(), parameter, parameter.decode())


@pytest.mark.parametrize("format", [BF16, FP16, FP32], ids=lambda format: format.name)
def test_floats_are_rounded_to_bf16(hardware, format):
    parameter = random_matrix(format, ROWS, COLUMNS, np.random.default_rng(0))
    device = hardware.open()
    assert_read_exactly(device, parameter, as_weights(parameter.decode(), device.card))


@pytest.mark.parametrize(
    ("cut", "exact"),
    [(32 * COLUMNS, True), (37 * COLUMNS, False), (32 * COLUMNS + 5, False)],
    ids=["at a strip", "inside a strip", "inside a row"],
)
def test_a_binding_of_two_parts(hardware, cut, exact):
    random = np.random.default_rng(0)
    first, second = (every_code(Q5, 2 * ROWS, COLUMNS, random) for _ in range(2))
    skip = 3 * COLUMNS
    parameter = joined(COLUMNS, (first, skip, skip + cut), (second, cut, ROWS * COLUMNS))
    device, values = hardware.open(), parameter.decode()
    assert_read_exactly(device, parameter, values if exact else as_weights(values, device.card))


def test_a_matrix_that_is_loaded_in_more_blocks_than_there_are_buffers(hardware, monkeypatch):
    monkeypatch.setattr(loader, "BLOCK_BYTES", 1)
    parameter = every_code(Q5, ROWS, COLUMNS, np.random.default_rng(1))
    assert_read_exactly(hardware.open(), parameter, parameter.decode())


def test_tied_weights_are_kept_once():
    def weight_bytes(*parameters):
        probe = Probe(DryDevice(card(4, 99)), 1)
        matrices = [probe.ops.matrix(parameter) for parameter in parameters]
        norm = probe.ops.norm(np.ones(COLUMNS, np.float32), 1e-6)
        probe.start(lambda batch: probe.ops.embed(batch, matrices[0], norm), matrices[-1])
        return probe.plan.weights

    table, other = (random_matrix(Q8, ROWS, COLUMNS, np.random.default_rng(0)) for _ in range(2))
    tied = joined(COLUMNS, (table, 0, ROWS * COLUMNS))
    assert weight_bytes(table, tied) == weight_bytes(table)
    assert weight_bytes(table, other) >= weight_bytes(table) + ROWS * COLUMNS


def test_what_the_gpu_cannot_read_is_refused_by_name():
    ops = Probe(DryDevice(card(4, 99)), 1).ops
    parameter = from_planes(BF16, (128, 100), [], name="mlp/up")
    for declare in (lambda: ops.matrix(parameter), lambda: ops.gated_matrix(parameter, parameter)):
        with pytest.raises(NinferError, match=r"\Amlp/up .*multiple of 8.*--backend cpu.*\Z"):
            declare()
