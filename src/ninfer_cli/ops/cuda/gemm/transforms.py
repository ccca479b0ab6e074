"""Launches the kernels that rotate or permute a GEMM's activations, or quantise them to INT8.

All of them commute with scaling a token, so the GEMM can still apply the fused RMS norm afterwards.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from ninfer_cli.artifact.parameter import Parameter
from ninfer_cli.artifact.quant.formats import BF16
from ninfer_cli.artifact.quant.transforms import ROTATION_BLOCK, Rotation, Transform
from ninfer_cli.artifact.requantise import recoded
from ninfer_cli.gpu.device import NULL, Kernel, Pointer
from ninfer_cli.ops.cuda.runtime.scratch import Scratch
from ninfer_cli.ops.cuda.runtime.workspace import FP32_BYTES, VECTOR, Buffer, Rows, Workspace, ceil_div

THREADS = ROTATION_BLOCK // VECTOR
UNROTATE = Kernel.of("inputs/hadamard", THREADS, Value="float", INVERSE=True, CODE_BITS=0)
PERMUTE = Kernel.of("inputs/permute", THREADS)


@dataclass(frozen=True)
class Int8Inputs:
    """A buffer for a GEMM's activations as INT8. See `kernels/inputs/int8.cuh`."""

    pointer: Pointer
    tile_m: int
    code_bits: int


NO_INT8 = Int8Inputs(NULL, 0, 0)


def unify_transforms(parameters: Sequence[Parameter]) -> tuple[list[Parameter], Transform | None]:
    """Returns the stored parameters and the transform of the one with most rows. Any with another become bf16."""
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

    def apply(self, transform: Transform | None, rows: Rows, codes: Int8Inputs = NO_INT8) -> Rows:
        """Returns the transformed rows, which last until the next call, and quantises them into `codes` if given."""
        grid = (rows.tokens, ceil_div(rows.width, THREADS * VECTOR), 1)
        if transform is not None:
            source, rows = rows, self._workspace.rows(Scratch.TRANSFORMED, rows.tokens, rows.width)
            arguments = (source.pointer, source.stride, self._tables[transform].pointer, rows.pointer)
            if isinstance(transform, Rotation):
                kernel = Kernel.of("inputs/hadamard", THREADS, Value="bf16", INVERSE=False, CODE_BITS=codes.code_bits)
                self._workspace.launch(kernel, grid, *arguments, codes.pointer, codes.tile_m)
                return rows
            self._workspace.launch(PERMUTE, grid, *arguments, rows.width)
        if codes.code_bits:
            kernel = Kernel.of("inputs/int8", THREADS, CODE_BITS=codes.code_bits)
            self._workspace.launch(kernel, grid, rows.pointer, rows.stride, rows.width, codes.pointer, codes.tile_m)
        return rows

    def rotated_rows(self, count: int, width: int) -> Pointer:
        """Reserves the buffer of fp32 rows that `unrotate` reads."""
        return self._workspace.scratch(Scratch.TRANSFORMED, count * width * FP32_BYTES)

    def unrotate(self, rotation: Rotation, count: int, width: int, output: Pointer) -> None:
        arguments = (self.rotated_rows(count, width), width, self._tables[rotation].pointer, output)
        grid = (count, width // ROTATION_BLOCK, 1)
        self._workspace.launch(UNROTATE, grid, *arguments, NO_INT8.pointer, NO_INT8.tile_m)
