"""The small tables of an MoE layer: those of its routing, and its experts' biases."""

import numpy as np

from ninfer_cli.gpu.device import NULL, Pointer
from ninfer_cli.ops.cuda.runtime.workspace import FP32_BYTES, Buffer, Workspace
from ninfer_cli.ops.cuda.weights.layout import SIDE_ROWS, TILE_ROWS, MatrixShape
from ninfer_cli.ops.protocol import ExpertBiases, Floats, Routing


class RoutingTable:
    """See `kernels/moe/scoring.cuh`."""

    def __init__(self, workspace: Workspace, routing: Routing, experts: int) -> None:
        rows = [(routing.logit_bias, 0), (routing.selection_bias, 0), (routing.scales, 1)]
        self._buffer = None
        if any(row is not None for row, _ in rows):
            table = [np.full(experts, neutral) if row is None else row for row, neutral in rows]
            self._buffer = workspace.constant(np.array(table, np.float32))
        groups, kept = routing.groups or (1, 1)
        self.parameters = {
            "SIGMOID": routing.sigmoid,
            "NORMALISES": routing.normalises,
            "GROUPS": groups,
            "KEPT_GROUPS": kept,
            "TABLED": self._buffer is not None,
        }

    @property
    def pointer(self) -> Pointer:
        return self._buffer.pointer if self._buffer else NULL


class BiasTables:
    """For the up and the down, each expert's biases in the order of its matrix's rows.

    A row of zeros comes before the first expert's, as a shared expert has the number -1 in a grouped GEMM.
    """

    def __init__(self, workspace: Workspace, biases: ExpertBiases, up: MatrixShape) -> None:
        if up.paired:
            sides = [each.reshape(len(each), -1, SIDE_ROWS) for each in (biases.gate, biases.up)]
            ups = np.concatenate(sides, axis=2).reshape(len(biases.up), -1)
        else:
            ups = np.hstack([_in_whole_strips(biases.gate), _in_whole_strips(biases.up)])
        tables = [np.pad(table, ((1, 0), (0, 0))).astype(np.float32) for table in (ups, biases.down)]
        self._tables: list[tuple[Buffer, int]] = [
            (workspace.constant(table), table.shape[1] * FP32_BYTES) for table in tables
        ]

    def pointer(self, projection: int) -> Pointer:
        buffer, row_bytes = self._tables[projection]
        return buffer.pointer + row_bytes


def _in_whole_strips(biases: Floats) -> Floats:
    return np.pad(biases, ((0, 0), (0, -biases.shape[1] % TILE_ROWS)))
