"""Launches `gemm/wgmma.cu`, the swizzle of its inputs and its split-K reductions."""

from functools import cache

from ninfer_cli.gpu.device import NULL, Kernel, Pointer
from ninfer_cli.ops.cuda.gemm.configs.wgmma import WgmmaPlan
from ninfer_cli.ops.cuda.gemm.tiling import STORE_FP32_NO_NORM, GemmOutput
from ninfer_cli.ops.cuda.runtime.scratch import Scratch
from ninfer_cli.ops.cuda.runtime.workspace import FP32_BYTES, VECTOR, WARP, Rows, Workspace, ceil_div
from ninfer_cli.ops.cuda.weights.layout import TILE_COLUMNS, Matrix

THREADS = 128
NORM_THREADS = 512
SWIZZLE = Kernel.of("gemm/swizzle", THREADS)


class WgmmaLauncher:
    """Inputs are laid out as in `gemm/swizzled_inputs.cuh`. A GEMM that feeds another also writes that layout."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace

    def swizzle(self, rows: Rows) -> Rows:
        """Returns `rows` with a swizzled copy, which lasts until the next call."""
        # The buffer is reserved even if a copy exists: with another config, the previous GEMM would make none.
        swizzled = self._workspace.rows(Scratch.SWIZZLED, rows.tokens, rows.width).pointer
        if rows.swizzled is not None:
            return rows
        grid = (rows.tokens, ceil_div(rows.width, THREADS * VECTOR), 1)
        self._workspace.launch(SWIZZLE, grid, rows.pointer, rows.stride, rows.width, swizzled)
        return rows.with_swizzled(swizzled)

    def swizzled_buffer(self, name: Scratch, rows: Rows) -> Pointer | None:
        """Reserves a buffer for a swizzled copy of `rows`, if their width allows one."""
        return None if rows.width % TILE_COLUMNS else self._workspace.rows(name, rows.tokens, rows.width).pointer

    def store(self, x: Rows, matrix: Matrix, plan: WgmmaPlan, y: GemmOutput, swizzled: Pointer = NULL) -> None:
        shape, split_k = matrix.shape, plan.split_k
        if split_k == 1:
            self._gemm(x, matrix, plan, y, swizzled)
            return
        kernel = Kernel.of("gemm/splitk_reduce", THREADS, ROWS=shape.rows, SPLIT_K=split_k, Epilogue=y.epilogue)
        grid = (x.tokens, ceil_div(shape.strips, THREADS), 1)
        self._workspace.launch(kernel, grid, self._partial_sums(x, matrix, plan), y.pointer, y.stride, swizzled)

    def add(
        self, x: Rows, matrix: Matrix, plan: WgmmaPlan, residual: Pointer, factor: Pointer, eps: float, normed: Rows
    ) -> Pointer | None:
        """Adds the GEMM to the residual stream and normalises the sum. Returns the swizzled copy of `normed`."""
        sums, swizzled = self._partial_sums(x, matrix, plan), self.swizzled_buffer(Scratch.NORMED_SWIZZLED, normed)
        arguments = (sums, residual, factor, eps, normed.pointer, swizzled or NULL)
        shared_bytes = NORM_THREADS // WARP * FP32_BYTES
        kernel = Kernel.of("gemm/splitk_residual", NORM_THREADS, shared_bytes, WIDTH=normed.width, SPLIT_K=plan.split_k)
        self._workspace.launch(kernel, (normed.tokens, 1, 1), *arguments)
        return swizzled

    def _partial_sums(self, x: Rows, matrix: Matrix, plan: WgmmaPlan) -> Pointer:
        sums = self._workspace.scratch(Scratch.TRANSIENT, plan.split_k * x.tokens * matrix.shape.rows * FP32_BYTES)
        self._gemm(x, matrix, plan, GemmOutput(STORE_FP32_NO_NORM, sums, matrix.shape.rows), NULL)
        return sums

    def _gemm(self, x: Rows, matrix: Matrix, plan: WgmmaPlan, y: GemmOutput, swizzled: Pointer) -> None:
        grid = (ceil_div(x.tokens, plan.config.tile_m), plan.split_k, plan.blocks_n)
        arguments = (matrix.buffer.pointer, x.swizzled or NULL, x.tokens, y.pointer, y.stride, swizzled)
        self._workspace.launch(_gemm_kernel(plan, y.epilogue), grid, *arguments)


@cache
def _gemm_kernel(plan: WgmmaPlan, epilogue: str) -> Kernel:
    return Kernel.of(
        "gemm/wgmma",
        plan.threads,
        plan.shared_bytes,
        Weights=plan.shape.tuned_type_name(plan.pipelines),
        Epilogue=epilogue,
        TILE_M=plan.config.tile_m,
        BLOCKS_PER_SM=plan.config.blocks_per_sm,
    )
