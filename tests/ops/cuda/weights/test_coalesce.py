"""Experts that are stored side by side load in few reads, to the bytes that they load to one by one."""

import numpy as np
import pytest

from ninfer_cli.artifact.quant.formats import Q4, Q5
from ninfer_cli.base.progress import silent
from ninfer_cli.ops.cuda.moe.launch import ExpertWeights
from ninfer_cli.ops.cuda.runtime.workspace import Buffer
from ninfer_cli.ops.cuda.weights import layout, loader
from tests.emulator.transfers import get
from tests.ops.cuda.support.weights import joined, random_matrix

COLUMNS, EXPERTS = 128, 5


def loaded(device, matrix):
    matrix.buffer = Buffer(matrix.shape.size, device.allocate(matrix.shape.size))
    weights = loader.WeightLoader([matrix])
    weights.run(device, device.allocate(weights.staging_bytes), silent)
    return get(device, matrix.buffer.pointer, matrix.shape.size, np.uint8)


@pytest.mark.parametrize("block_bytes", [1, 9000, 1 << 20])
@pytest.mark.parametrize(
    ("rows", "places", "pieces"),
    [
        (24, lambda expert: [(0, 2 * expert), (0, 2 * expert + 1)], 1),
        (24, lambda expert: [(0, expert), (1, expert)], 1),
        (24, lambda expert: [(0, 2 * expert + 1), (0, 2 * expert)], EXPERTS),
        (20, lambda expert: [(0, 2 * expert), (0, 2 * expert + 1)], EXPERTS),
        (20, lambda expert: [(0, expert), (1, expert)], EXPERTS),
        (32, lambda expert: [(0, expert)], 1),
        (32, lambda expert: [(expert // 3, expert)], 2),
        (24, lambda expert: [(0, expert)], EXPERTS),
    ],
    ids=["in turn", "apart", "up first", "ragged in turn", "ragged apart", "downs", "two tensors", "half a strip"],
)
def test_the_bytes_are_the_same(hardware, monkeypatch, block_bytes, rows, places, pieces):
    monkeypatch.setattr(loader, "BLOCK_BYTES", block_bytes)
    device, random, size = hardware.open(), np.random.default_rng(0), rows * COLUMNS
    tensors = [random_matrix(Q5 if rows == 32 else Q4, 2 * EXPERTS * rows, COLUMNS, random) for _ in range(2)]

    def matrix(expert):
        parameters = [joined(COLUMNS, (tensors[id], at * size, (at + 1) * size)) for id, at in places(expert)]
        return layout.pair(*parameters) if len(parameters) == 2 else layout.stack(parameters)

    experts = [matrix(expert) for expert in range(EXPERTS)]
    together = ExpertWeights.of(experts).matrix
    assert len(together.pieces) == pieces
    np.testing.assert_array_equal(loaded(device, together), np.concatenate([loaded(device, each) for each in experts]))
