"""Dequantise + cuBLAS, for large M: a range of strips at a time is dequantised to bf16 and multiplied."""

from dataclasses import dataclass

from ninfer_cli.gpu.device import Gemm, Kernel, Pointer
from ninfer_cli.ops.cuda.runtime.scratch import Scratch
from ninfer_cli.ops.cuda.runtime.workspace import BF16_BYTES, WARP, Rows, Workspace, ceil_div
from ninfer_cli.ops.cuda.weights.layout import TILE_COLUMNS, TILE_ROWS, Matrix

WARPS = 8
WARP_TILES = 2
MAX_STRIPS = 1 << 15
"""This keeps the grid within CUDA's limit when rows are short."""


@dataclass(frozen=True)
class StripRange:
    """Strips that are dequantised together."""

    matrix: Matrix
    first: int
    strips: int

    @property
    def first_row(self) -> int:
        return self.first * TILE_ROWS

    @property
    def rows(self) -> int:
        return self.strips * TILE_ROWS

    def dequantise(self, workspace: Workspace, scratch: Scratch = Scratch.TRANSIENT) -> Rows:
        """The rows are tensor-core operands, and are padded to whole tiles."""
        shape = self.matrix.shape
        dense = workspace.rows(scratch, self.rows, shape.strip_tiles * TILE_COLUMNS)
        grid = (ceil_div(shape.strip_tiles, WARPS * WARP_TILES), self.strips, 1)
        kernel = Kernel.of("weights/dequantise", WARPS * WARP, Weights=shape.type_name, WARP_TILES=WARP_TILES)
        workspace.launch(kernel, grid, self.matrix.buffer.pointer, self.first, dense.pointer)
        return dense

    def multiply(self, workspace: Workspace, x: Rows, y: Pointer, stride: int, fp32: bool, add: bool = False) -> None:
        """`y` points at the output column of the range's first row."""
        shape, dense = self.matrix.shape, self.dequantise(workspace)
        operands = (x.pointer, x.stride, dense.pointer, dense.stride)
        workspace.gemm(Gemm(x.tokens, self.rows, shape.columns, *operands, y, stride, y_is_fp32=fp32, accumulate=add))


def slices(matrix: Matrix, max_bytes: int) -> list[StripRange]:
    """Cuts a matrix into the fewest even ranges that take at most `max_bytes` each as bf16."""
    return even_slices(matrix, max_bytes // (matrix.shape.strip_tiles * TILE_ROWS * TILE_COLUMNS * BF16_BYTES))


def even_slices(matrix: Matrix, max_strips: int) -> list[StripRange]:
    strips = matrix.shape.strips
    step = ceil_div(strips, ceil_div(strips, min(max(max_strips, 1), MAX_STRIPS)))
    return [StripRange(matrix, first, min(step, strips - first)) for first in range(0, strips, step)]
