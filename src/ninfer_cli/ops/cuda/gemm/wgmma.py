"""Launches `gemm/wgmma.cu`, and the kernels that arrange its inputs and join its splits."""

from functools import cache

from ninfer_cli.gpu.device import NULL, Kernel, Pointer
from ninfer_cli.ops.cuda.gemm.configs.wgmma import WgmmaPlan
from ninfer_cli.ops.cuda.gemm.tiling import STORE_FP32_NO_NORM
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

    def arrange(self, rows: Rows, ready: Pointer | None) -> Pointer:
        """The result lasts until the next call. Room is taken even if a copy is `ready`: other routes make none."""
        swizzled = self._workspace.rows(Scratch.SWIZZLED, rows.tokens, rows.width).pointer
        if ready is not None:
            return ready
        grid = (rows.tokens, ceil_div(rows.width, THREADS * VECTOR), 1)
        self._workspace.launch(SWIZZLE, grid, rows.pointer, rows.stride, rows.width, swizzled)
        return swizzled

    def room(self, name: Scratch, rows: Rows) -> Pointer | None:
        """For an arranged copy of the scratch buffer of this name, if it can have one."""
        if rows.width % TILE_COLUMNS:
            return None
        return self._workspace.rows(name, rows.tokens, rows.width).pointer

    def store(
        self,
        inputs: Pointer,
        tokens: int,
        matrix: Matrix,
        plan: WgmmaPlan,
        epilogue: str,
        output: Pointer,
        stride: int,
        swizzled: Pointer | None = None,
    ) -> None:
        outputs = (output, stride, swizzled or NULL)
        if plan.split_k == 1:
            self._multiply(inputs, tokens, matrix, plan, epilogue, outputs)
            return
        kernel = _reduce_kernel(matrix.shape.rows, plan.split_k, epilogue)
        grid = (tokens, ceil_div(matrix.shape.strips, THREADS), 1)
        self._workspace.launch(kernel, grid, self._split_sums(inputs, tokens, matrix, plan), *outputs)

    def add(
        self,
        inputs: Pointer,
        matrix: Matrix,
        plan: WgmmaPlan,
        residual: Pointer,
        factor: Pointer,
        eps: float,
        normed: Rows,
    ) -> Pointer | None:
        """Adds the product to the stream and normalises that. Returns the arranged copy of `normed`."""
        sums, swizzled = (
            self._split_sums(inputs, normed.tokens, matrix, plan),
            self.room(Scratch.NORMED_SWIZZLED, normed),
        )
        arguments = (sums, residual, factor, eps, normed.pointer, swizzled or NULL)
        self._workspace.launch(_residual_kernel(normed.width, plan.split_k), (normed.tokens, 1, 1), *arguments)
        return swizzled

    def _split_sums(self, inputs: Pointer, tokens: int, matrix: Matrix, plan: WgmmaPlan) -> Pointer:
        sums = self._workspace.scratch(Scratch.TRANSIENT, plan.split_k * tokens * matrix.shape.rows * FP32_BYTES)
        self._multiply(inputs, tokens, matrix, plan, STORE_FP32_NO_NORM, (sums, matrix.shape.rows, NULL))
        return sums

    def _multiply(
        self,
        inputs: Pointer,
        tokens: int,
        matrix: Matrix,
        plan: WgmmaPlan,
        epilogue: str,
        outputs: tuple[Pointer, int, Pointer],
    ) -> None:
        grid = (ceil_div(tokens, plan.config.tile_m), plan.split_k, plan.blocks_n)
        self._workspace.launch(_gemm_kernel(plan, epilogue), grid, matrix.buffer.pointer, inputs, tokens, *outputs)


@cache
def _gemm_kernel(plan: WgmmaPlan, epilogue: str) -> Kernel:
    return Kernel.of(
        "gemm/wgmma",
        plan.threads,
        plan.shared_bytes,
        Weights=plan.shape.type_name(plan.pipelines),
        Epilogue=epilogue,
        TILE_M=plan.config.tile_m,
        BLOCKS_PER_SM=plan.config.blocks_per_sm,
    )


@cache
def _reduce_kernel(rows: int, split_k: int, epilogue: str) -> Kernel:
    return Kernel.of("gemm/splitk_reduce", THREADS, ROWS=rows, SPLIT_K=split_k, Epilogue=epilogue)


@cache
def _residual_kernel(width: int, split_k: int) -> Kernel:
    return Kernel.of(
        "gemm/splitk_residual", NORM_THREADS, NORM_THREADS // WARP * FP32_BYTES, WIDTH=width, SPLIT_K=split_k
    )
