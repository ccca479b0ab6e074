"""Launches the kernels that rotate or permute a matrix's input.

Both are linear, so they commute with the last step of a norm, which the projection that follows does as usual.
"""

from collections.abc import Sequence

import ml_dtypes
import numpy as np

from ninfer_cli.artifact.formats import BF16
from ninfer_cli.artifact.parameter import Parameter
from ninfer_cli.artifact.recoded import recoded
from ninfer_cli.artifact.transforms import ROTATION_BLOCK, Rotation, Transform
from ninfer_cli.gpu.device import Kernel, Pointer
from ninfer_cli.ops.cuda.workspace import FP32_BYTES, VECTOR, Buffer, Rows, Workspace, ceil_div

THREADS = ROTATION_BLOCK // VECTOR
ROTATE = Kernel.of("rotate", THREADS, Value="bf16", UNDO=False)
UNROTATE = Kernel.of("rotate", THREADS, Value="float", UNDO=True)
PERMUTE = Kernel.of("permute", THREADS)
SCRATCH = "transformed"


def on_one_input(parameters: Sequence[Parameter]) -> tuple[list[Parameter], Transform | None]:
    """The transform of the tallest, and stored rows that all want it. Those that wanted another become bf16."""
    transform = max(parameters, key=lambda parameter: parameter.shape[0]).transform
    alike = (each if each.transform == transform else recoded(each, BF16, transform) for each in parameters)
    return [parameter.stored for parameter in alike], transform


class Transforms:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._tables: dict[Transform, Buffer] = {}

    def declare(self, transform: Transform | None) -> None:
        if transform is None or transform in self._tables:
            return
        table = transform.signs.astype(ml_dtypes.bfloat16) if isinstance(transform, Rotation) else transform.columns
        self._tables[transform] = self._workspace.constant(table.view(np.int32))

    def apply(self, transform: Transform | None, rows: Rows) -> Rows:
        """The result lasts until the next call."""
        if transform is None:
            return rows
        output = self._workspace.rows(SCRATCH, rows.tokens, rows.width)
        grid = (rows.tokens, ceil_div(rows.width, THREADS * VECTOR), 1)
        arguments = (rows.pointer, rows.stride, self._tables[transform].pointer, output.pointer)
        if isinstance(transform, Rotation):
            self._workspace.launch(ROTATE, grid, *arguments)
        else:
            self._workspace.launch(PERMUTE, grid, *arguments, rows.width)
        return output

    def rotated_rows(self, count: int, width: int) -> Pointer:
        """Room for the fp32 rows that `unrotate` reads."""
        return self._workspace.scratch(SCRATCH, count * width * FP32_BYTES)

    def unrotate(self, rotation: Rotation, count: int, width: int, output: Pointer) -> None:
        arguments = (self.rotated_rows(count, width), width, self._tables[rotation].pointer, output)
        self._workspace.launch(UNROTATE, (count, width // ROTATION_BLOCK, 1), *arguments)
