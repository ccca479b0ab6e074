"""Launches `gemm/batched.cu`: each head of a row times a matrix of its own."""

from dataclasses import replace
from functools import cache

from ninfer_cli.base.errors import NinferError
from ninfer_cli.gpu.device import Card, Kernel
from ninfer_cli.ops.cuda.gemm.configs.large_m import MEDIUM_TILE_M, MMA_TOKENS
from ninfer_cli.ops.cuda.gemm.configs.small_m import MAX_SMALL_M
from ninfer_cli.ops.cuda.gemm.tiling import STORE_BF16, TileConfig, mma_kernel, plan_mma
from ninfer_cli.ops.cuda.runtime.workspace import Rows, Workspace, ceil_div
from ninfer_cli.ops.cuda.weights.layout import TILE_ROWS, Matrix, MatrixShape, Segment

SMALL_M = TileConfig(warps_n=2, warps_k=4, warp_strips=1, warp_tiles=2, blocks_per_sm=2)
LARGE_M = TileConfig(warps_n=4, warps_k=1, warp_strips=1, warp_tiles=2, blocks_per_sm=2)


class BatchedGemm:
    def __init__(self, workspace: Workspace, matrix: Matrix, heads: int, name: str) -> None:
        """`matrix` has the heads' rows one after another."""
        [(_, rows)], (first, *others) = matrix.outputs, matrix.shape.segments
        if others or matrix.transform or rows % (heads * TILE_ROWS):
            raise NinferError(
                f"{name} needs --backend cpu; the GPU takes one plain format, "
                f"and a multiple of {TILE_ROWS} rows for each head"
            )
        self._workspace, self._matrix, self._heads = workspace, matrix, heads
        self._shape = MatrixShape(matrix.shape.columns, (Segment(first.format, first.strips // heads),))
        self.width = rows

    def multiply(self, rows: Rows, output: Rows) -> None:
        """Each matrix reads the start of its head."""
        tile_m = next((size for size in (1, MMA_TOKENS, MAX_SMALL_M) if rows.tokens <= size), MEDIUM_TILE_M)
        kernel, blocks_n = _kernel(self._workspace.card, self._shape, tile_m)
        self._workspace.launch(
            kernel,
            (ceil_div(rows.tokens, tile_m), self._heads, blocks_n),
            *(self._matrix.buffer.pointer, self._shape.size, rows.pointer, rows.stride, rows.width // self._heads),
            *(rows.tokens, output.pointer, output.stride),
        )


@cache
def _kernel(card: Card, shape: MatrixShape, tile_m: int) -> tuple[Kernel, int]:
    config = (SMALL_M if tile_m <= MAX_SMALL_M else LARGE_M)._replace(tile_m=tile_m)
    plan = plan_mma(card, shape, config if card.has_bf16 else config._replace(blocks_per_sm=1))
    return replace(mma_kernel(plan, STORE_BF16), path="gemm/batched"), plan.blocks_n
