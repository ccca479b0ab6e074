"""Measures how much faster a card prefills with INT8 GEMMs than with 16-bit ones, their conversions included."""

from bisect import insort
from collections.abc import Callable
from functools import partial

from ninfer_cli.artifact.quant.formats import Q4
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.progress import silent
from ninfer_cli.gpu.device import NULL, Device
from ninfer_cli.ops.config import BackendConfig
from ninfer_cli.ops.cuda.gemm.epilogues import Norm
from ninfer_cli.ops.cuda.gemm.launch import GemmLauncher, Hidden
from ninfer_cli.ops.cuda.runtime.dispatch import SingleConfigDispatcher
from ninfer_cli.ops.cuda.runtime.scratch import Scratch
from ninfer_cli.ops.cuda.runtime.workspace import Buffer, Workspace
from ninfer_cli.ops.cuda.weights.layout import TILE_ROWS, Matrix, MatrixShape, Segment

TOKENS, ROWS, COLUMNS = 2048, 8192, 4096
CALLS = 3
"""The GEMMs in one timing, so that the card does not wait for the host."""
MIN_ROUNDS, MAX_ROUNDS = 8, 40
AGREEING, TOLERANCE = 5, 1.1
"""A route's best time is trusted once so many of its timings are within this factor of it."""


def int8_speedup(device: Device, clock: Callable[[], float]) -> float:
    """This allocates about 200 MiB, which the device keeps until it is closed.

    The two take turns, and each one's best time counts, so that a rising GPU clock favours neither.
    """
    workspace = Workspace(device, BackendConfig(TOKENS, 1, 1))
    gemms = GemmLauncher(workspace, SingleConfigDispatcher(device.card))
    shape = MatrixShape(COLUMNS, (Segment(Q4, ROWS // TILE_ROWS),))
    wide, int8 = Matrix(shape, (), ()), Matrix(shape, (), (), w8a8=True)
    wide.buffer = int8.buffer = weights = workspace.weights(shape.size)

    def multiply(matrix: Matrix) -> None:
        gemms.linear(Hidden(NULL, Norm(Buffer(0), 0.0), workspace.rows(Scratch.NORMED, TOKENS, COLUMNS)), matrix)

    with workspace.dry_run():
        multiply(wide)
        multiply(int8)
    workspace.allocate(0)
    device.clear(weights.pointer, weights.size)
    device.load(workspace.kernels, silent)
    timings: dict[Matrix, list[float]] = {wide: [], int8: []}
    for rounds in range(1, MAX_ROUNDS + 1):
        for matrix, own in timings.items():
            insort(own, _seconds(device, clock, partial(multiply, matrix)))
        if rounds >= MIN_ROUNDS and all(own[AGREEING - 1] < TOLERANCE * own[0] for own in timings.values()):
            return timings[wide][0] / timings[int8][0]
    raise NinferError("its timings vary too much, so another program may be using it")


def _seconds(device: Device, clock: Callable[[], float], call: Callable[[], None]) -> float:
    device.mark()()
    start = clock()
    for _ in range(CALLS):
        call()
    device.mark()()
    return clock() - start
