"""Launches the GEMMs, the embedding lookup and the RMS norms between them."""

from dataclasses import dataclass

import numpy as np

from ninfer_cli.artifact.quant.transforms import Rotation
from ninfer_cli.base.errors import NinferError
from ninfer_cli.gpu.device import NULL, Argument, Kernel, Pointer
from ninfer_cli.ops.cuda.gemm.configs.select import (
    CUBLAS_ABOVE,
    LAST_MMA_BUCKET,
    M_BUCKETS,
    M_SUB_BUCKETS,
    GemmOperation,
    GemmPlan,
    shrink_tile_m,
    with_int8,
    without_cublas,
)
from ninfer_cli.ops.cuda.gemm.configs.wgmma import WgmmaPlan
from ninfer_cli.ops.cuda.gemm.cublas import slices
from ninfer_cli.ops.cuda.gemm.epilogues import AnyMatrix, FinishedMatrix, Norm, Part
from ninfer_cli.ops.cuda.gemm.fp4 import multiply_fp4
from ninfer_cli.ops.cuda.gemm.scaled import FP16, multiply_scaled, w8a8_codec
from ninfer_cli.ops.cuda.gemm.smoothing import Smoothing
from ninfer_cli.ops.cuda.gemm.tiling import (
    ACTIVATIONS,
    ADD_RESIDUAL,
    GATED_STORES,
    NO_PREFETCH,
    STORE_BF16,
    STORE_BRANCH,
    STORE_FP32,
    STORE_FP32_NO_NORM,
    GemmOutput,
    L2Prefetch,
    MmaPlan,
    int8_tile_bytes,
    mma_kernel,
)
from ninfer_cli.ops.cuda.gemm.transforms import NO_INT8, Int8Inputs, Transforms
from ninfer_cli.ops.cuda.gemm.wgmma import WgmmaLauncher
from ninfer_cli.ops.cuda.runtime.dispatch import Dispatcher
from ninfer_cli.ops.cuda.runtime.inputs import Inputs
from ninfer_cli.ops.cuda.runtime.scratch import Scratch
from ninfer_cli.ops.cuda.runtime.workspace import (
    BF16_BYTES,
    FP32_BYTES,
    VECTOR,
    WARP,
    Rows,
    Workspace,
    ceil_div,
)
from ninfer_cli.ops.cuda.weights.layout import SIDE_ROWS, TILE_ROWS, Matrix
from ninfer_cli.ops.protocol import Activation

THREADS = 256
"""The block size of the elementwise and norm kernels."""
MAX_GRID_ROWS = 65_535
"""CUDA's limit on a grid's second axis. An MoE layer's pairs may be more."""
DEQUANTISED_BYTES_PER_TOKEN = 96 << 10
"""The buffer of dequantised weights grows with the prefill chunk, so a smaller chunk frees this memory too."""
MAX_DEQUANTISED_BYTES = 176 << 20
PREFETCH_BYTES = 3 << 20
"""A GEMM prefetches into L2 about as much as memory delivers while a kernel starts.
Prefetching more during attention and DeltaNet gains nothing on an H100."""


@dataclass(frozen=True)
class Hidden:
    """The residual stream, with its normalised copy in bf16."""

    residual: Pointer
    """fp32, shaped like `normed`."""
    norm: Norm
    normed: Rows
    squares: Pointer | None = None
    """If set, `normed` is still to be divided by the RMS that these sums give. See `kernels/gemm/epilogues.cuh`."""
    swizzled: Pointer | None = None
    """A copy of `normed` for `gemm/wgmma.cu`."""

    def rows(self, first: int, count: int) -> "Hidden":
        width = self.normed.width
        normed = Rows(self.normed.pointer + first * width * BF16_BYTES, count, width, width)
        squares = None if self.squares is None else self.squares + first * width // TILE_ROWS * FP32_BYTES
        return Hidden(self.residual + first * width * FP32_BYTES, self.norm, normed, squares)


class GemmLauncher:
    def __init__(self, workspace: Workspace, dispatcher: Dispatcher) -> None:
        self._workspace = workspace
        self._dispatcher = dispatcher
        self._previous: Matrix | None = None
        self.looked_up: set[Matrix] = set()
        self.multiplied: set[Matrix] = set()
        """The two sets say how dry runs have used matrices."""
        self._wgmma = WgmmaLauncher(workspace)
        self.transforms = Transforms(workspace)
        self.smoothing = Smoothing(workspace)
        self._dequantised_bytes = min(workspace.config.pass_tokens * DEQUANTISED_BYTES_PER_TOKEN, MAX_DEQUANTISED_BYTES)

    def embed(self, inputs: Inputs, upcoming: Pointer, table: AnyMatrix, norm: Norm) -> Hidden:
        tokens, width = inputs.shape.tokens, table.shape.columns
        if width % TILE_ROWS:
            raise NinferError(
                f"the hidden size {width} is not a multiple of {TILE_ROWS}; only --backend cpu can run it"
            )
        self._previous = None
        residual = self._workspace.scratch(Scratch.RESIDUAL, tokens * width * FP32_BYTES)
        # A pass's first kernel has no PDL, so later ones may read what earlier passes wrote before their PDL wait.
        self.look_up(table, inputs.tokens, tokens, upcoming, residual, pdl=False)
        row = 0
        for span in inputs.host_spans:
            for first, rows in span.embedded:
                self._workspace.device.upload(residual + (row + first) * width * FP32_BYTES, rows.view(np.uint8))
                self._workspace.forbid_pdl()
            row += len(span.tokens)
        return self._normalise(residual, norm, self._workspace.rows(Scratch.NORMED, tokens, width))

    def look_up(
        self,
        table: AnyMatrix,
        tokens: Pointer,
        count: int,
        upcoming: Pointer,
        output: Pointer,
        following: bool = False,
        pdl: bool = True,
    ) -> None:
        """Writes the embedding, in fp32, of each `Token` or of the token that follows it."""
        if isinstance(table, FinishedMatrix):
            self.look_up(table.matrix, tokens, count, upcoming, output, following, pdl)
            table.finisher.rescale(output, count, table.shape.columns)
            return
        if not isinstance(table.transform, Rotation | None):
            raise NinferError(f"a table of tokens has {table.transform.role}; only --backend cpu can run it")
        self.looked_up.add(table)
        width = table.shape.columns
        stored = output if table.transform is None else self.transforms.rotated_rows(count, width)
        arguments = (table.buffer.pointer, tokens, int(following), upcoming, stored)
        kernel = Kernel.of("residual/embed", THREADS, Weights=table.shape.type_name)
        self._workspace.launch(kernel, (count, 1, 1), *arguments, pdl=pdl)
        if table.transform is not None:
            self.transforms.unrotate(table.transform, count, width, output)

    def select(self, hidden: Hidden, rows: Pointer, count: int, residual: Pointer = NULL) -> Hidden:
        """Normalises the listed rows, or else the first. They can be added to only if given a `residual` buffer."""
        normed = self._workspace.rows(Scratch.NORMED, count, hidden.normed.width)
        self._normalise(hidden.residual, hidden.norm, normed, rows, residual)
        return Hidden(residual, hidden.norm, normed)

    def start_residual(self, rows: Rows, matrix: Matrix, norm: Norm) -> Hidden:
        """Starts a new residual stream with the GEMM of `rows` and `matrix`."""
        residual = self._workspace.scratch(Scratch.RESIDUAL, rows.tokens * matrix.shape.rows * FP32_BYTES)
        self.store(Hidden(NULL, norm, rows), matrix, STORE_FP32_NO_NORM, residual)
        return self._normalise(residual, norm, self._workspace.rows(Scratch.NORMED, rows.tokens, matrix.shape.rows))

    def linear(self, hidden: Hidden, matrix: Matrix) -> list[Rows]:
        tokens = hidden.normed.tokens
        output = self._workspace.rows(Scratch.LINEAR_OUTPUT, tokens, matrix.shape.rows)
        self.store(hidden, matrix, STORE_BF16, output.pointer)
        return [Rows(output.pointer + row * BF16_BYTES, tokens, rows, output.stride) for row, rows in matrix.outputs]

    def swiglu(self, hidden: Hidden, matrix: Matrix, activation: Activation = Activation.SILU) -> Rows:
        tokens = hidden.normed.tokens
        (_, width), (up_offset, _) = matrix.outputs
        output = self._workspace.rows(Scratch.ACTIVATIONS, tokens, width)
        target = GemmOutput(GATED_STORES[activation], output.pointer, width)
        if not matrix.shape.paired:
            gate, _ = self.linear(hidden, matrix)
            self.gate(gate.pointer, gate.stride, VECTOR, up_offset, output, activation)
        elif isinstance(plan := self._plan(matrix, tokens), WgmmaPlan):
            inputs = self._wgmma_inputs(self.scaled(hidden), hidden.swizzled, matrix)
            swizzled = self._wgmma.swizzled_buffer(Scratch.ACTIVATIONS_SWIZZLED, output)
            self._wgmma.store(inputs, matrix, plan, target, swizzled or NULL)
            return output.with_swizzled(swizzled)
        elif plan:
            self._mma_store(hidden, matrix, plan, target)
        elif matrix.w8a8 or matrix.fp4 or not self._workspace.card.has_bf16:
            self._cublas(self.scaled(hidden), matrix, target)
        else:
            normed = self.transforms.apply(matrix.transform, self.scaled(hidden))
            for part in slices(matrix, self._dequantised_bytes):
                pairs = self._workspace.rows(Scratch.LINEAR_OUTPUT, tokens, part.rows)
                part.multiply(self._workspace, normed, pairs.pointer, pairs.stride, fp32=False)
                columns = Rows(output.pointer + part.first_row // 2 * BF16_BYTES, tokens, part.rows // 2, width)
                self.gate(pairs.pointer, pairs.stride, TILE_ROWS, SIDE_ROWS, columns, activation)
        return output

    def add_linear(self, hidden: Hidden, rows: Rows, matrix: Matrix, norm: Norm) -> Hidden:
        normed, plan = hidden.normed, self._plan(matrix, rows.tokens)
        if plan is None:
            self._cublas(rows, matrix, GemmOutput(ADD_RESIDUAL, hidden.residual, matrix.shape.rows))
            return self._normalise(hidden.residual, norm, normed)
        if isinstance(plan, WgmmaPlan):
            inputs = self._wgmma_inputs(rows, rows.swizzled, matrix)
            swizzled = self._wgmma.add(inputs, matrix, plan, hidden.residual, norm.factor.pointer, norm.eps, normed)
            return Hidden(hidden.residual, norm, normed, swizzled=swizzled)
        squares = self._workspace.scratch(Scratch.SQUARES, rows.tokens * matrix.shape.strips * FP32_BYTES)
        outputs = (hidden.residual, normed.width, norm.factor.pointer, normed.pointer, squares)
        self._mma(rows, matrix, plan, ADD_RESIDUAL, NULL, 0.0, *outputs)
        return Hidden(hidden.residual, norm, normed, squares)

    def add_branch(self, hidden: Hidden, rows: Rows, finished: FinishedMatrix, norm: Norm) -> Hidden:
        """Does as `add_linear`, with an epilogue between the GEMM and the sum."""
        branch = self._workspace.scratch(Scratch.LINEAR_OUTPUT, rows.tokens * finished.shape.rows * FP32_BYTES)
        self.multiply(rows, finished.matrix, STORE_BRANCH, branch)
        finished.finisher.add(hidden.residual, norm, hidden.normed, Part(branch))
        return Hidden(hidden.residual, norm, hidden.normed)

    def multiply(self, rows: Rows, matrix: Matrix, epilogue: str, output: Pointer) -> None:
        """Does as `store`, for an input that is not the residual stream."""
        target = GemmOutput(epilogue, output, matrix.shape.rows)
        if isinstance(plan := self._plan(matrix, rows.tokens), WgmmaPlan):
            self._wgmma.store(self._wgmma_inputs(rows, rows.swizzled, matrix), matrix, plan, target)
        elif plan:
            self._mma(rows, matrix, plan, epilogue, NULL, 0.0, output, target.stride, NULL, NULL, NULL)
        else:
            self._cublas(rows, matrix, target)

    def logits(self, hidden: Hidden, head: AnyMatrix, first: int, count: int) -> Pointer:
        """Returns [count, head.shape.rows] of fp32, for `count` rows of the residual stream from `first`."""
        if isinstance(head, FinishedMatrix):
            head.finisher.rescale(output := self.logits(hidden, head.matrix, first, count), count, head.shape.rows)
            return output
        output = self._workspace.scratch(Scratch.LINEAR_OUTPUT, count * head.shape.rows * FP32_BYTES)
        self.store(hidden.rows(first, count), head, STORE_FP32, output)
        return output

    def _normalise(
        self, residual: Pointer, norm: Norm, normed: Rows, rows: Pointer = NULL, copy: Pointer = NULL
    ) -> Hidden:
        arguments = (residual, rows, norm.factor.pointer, norm.eps, normed.pointer, copy)
        kernel = Kernel.of("residual/rms_norm", THREADS, THREADS // WARP * FP32_BYTES, WIDTH=normed.width)
        self._workspace.launch(kernel, (normed.tokens, 1, 1), *arguments)
        return Hidden(residual, norm, normed)

    def store(self, hidden: Hidden, matrix: Matrix, epilogue: str, output: Pointer) -> None:
        target = GemmOutput(epilogue, output, matrix.shape.rows)
        if isinstance(plan := self._plan(matrix, hidden.normed.tokens), WgmmaPlan):
            self._wgmma.store(self._wgmma_inputs(self.scaled(hidden), hidden.swizzled, matrix), matrix, plan, target)
        elif plan:
            self._mma_store(hidden, matrix, plan, target)
        else:
            self._cublas(self.scaled(hidden), matrix, target)

    def scaled(self, hidden: Hidden) -> Rows:
        """Returns the fully normalised residual stream, for readers without the fused norm. `hidden` is unchanged."""
        normed = hidden.normed
        if hidden.squares is None:
            # Reserved anyway: autotuning changes the previous GEMM's config without another dry run.
            self._workspace.rows(Scratch.SCALED, min(normed.tokens, LAST_MMA_BUCKET), normed.width)
            return normed
        rows = self._workspace.rows(Scratch.SCALED, normed.tokens, normed.width)
        return self._normalise(hidden.residual, hidden.norm, rows).normed

    def _wgmma_inputs(self, rows: Rows, swizzled: Pointer | None, matrix: Matrix) -> Rows:
        return self._wgmma.swizzle(self.transforms.apply(matrix.transform, rows.with_swizzled(swizzled)))

    def gate(
        self, gates: Pointer, stride: int, gate_step: int, up_offset: int, output: Rows, activation: Activation
    ) -> None:
        """Joins the gates and ups that a GEMM has stored; see `gemm/swiglu.cu`."""
        kernel = Kernel.of(
            "gemm/swiglu", THREADS, Activation=ACTIVATIONS[activation], GATE_STEP=gate_step, UP_OFFSET=up_offset
        )
        for first in range(0, output.tokens, MAX_GRID_ROWS):
            grid = (ceil_div(output.width, THREADS * VECTOR), min(output.tokens - first, MAX_GRID_ROWS), 1)
            source, target = gates + first * stride * BF16_BYTES, output.pointer + first * output.stride * BF16_BYTES
            self._workspace.launch(kernel, grid, source, stride, output.width, target, output.stride)

    def _plan(self, matrix: Matrix, tokens: int) -> GemmPlan:
        if self._workspace.in_dry_run:
            if self._previous is not None and self._previous is not matrix:
                self._previous.following = matrix
            self._previous = matrix
            self.multiplied.add(matrix)
        plan = self._dispatcher.pick(GemmOperation(matrix.shape), tokens)
        if matrix.w8a8 and tokens > CUBLAS_ABOVE:
            return None  # The config was chosen against 16-bit cuBLAS.
        if plan is None and self._workspace.config.avoids_cublas:
            plan = without_cublas(self._workspace.card, matrix.shape, self._dispatcher.round_up(tokens, M_BUCKETS))
        return plan and shrink_tile_m(self._workspace.card, plan, self._dispatcher.round_up(tokens, M_SUB_BUCKETS))

    def _mma_store(self, hidden: Hidden, matrix: Matrix, plan: MmaPlan, target: GemmOutput) -> None:
        arguments = (hidden.squares or NULL, hidden.norm.eps, target.pointer, target.stride, NULL, NULL, NULL)
        self._mma(hidden.normed, matrix, plan, target.epilogue, *arguments)

    def _mma(self, rows: Rows, matrix: Matrix, plan: MmaPlan, epilogue: str, *epilogue_arguments: Argument) -> None:
        workspace, codes = self._workspace, NO_INT8
        if matrix.int8_min_tokens and rows.tokens >= matrix.int8_min_tokens and epilogue != STORE_FP32:
            plan = with_int8(workspace.card, plan, self._dispatcher.round_up(rows.tokens, M_SUB_BUCKETS))
            codes = self._int8_buffer(plan, rows.tokens)
        rows = self.transforms.apply(matrix.transform, rows, codes)
        self.smoothing.observe(rows, matrix)
        split_k, blocks_m = plan.config.split_k, ceil_div(rows.tokens, plan.config.tile_m)
        sums = counters = NULL
        if split_k > 1:
            sums = workspace.scratch(Scratch.SPLIT_K_SUMS, split_k * rows.tokens * matrix.shape.rows * FP32_BYTES)
            counters = workspace.scratch(Scratch.SPLIT_K_COUNTERS, blocks_m * plan.blocks_n * FP32_BYTES)
        workspace.launch(
            mma_kernel(plan, epilogue),
            (blocks_m, split_k, plan.blocks_n),
            *(matrix.buffer.pointer, rows.pointer, rows.stride, rows.tokens, *epilogue_arguments),
            *(sums, counters, *self._prefetch(matrix, plan, rows.tokens), plan.wave, codes.pointer),
        )

    def _int8_buffer(self, plan: MmaPlan, tokens: int) -> Int8Inputs:
        tile_m, bits = plan.config.tile_m, max(pipeline.code_bits for pipeline in plan.pipelines)
        size = ceil_div(tokens, tile_m) * plan.shape.strip_tiles * int8_tile_bytes(tile_m)
        return Int8Inputs(self._workspace.scratch(Scratch.INT8_INPUTS, size), tile_m, bits)

    def _prefetch(self, matrix: Matrix, plan: MmaPlan, tokens: int) -> L2Prefetch:
        """With PDL a GEMM prefetches its own weights past the pipeline, and without it the next GEMM's first."""
        if plan.pdl:
            return plan.prefetch(matrix.buffer.pointer, PREFETCH_BYTES, past_pipeline=True)
        if following := matrix.following:
            next_plan = self._dispatcher.pick(GemmOperation(following.shape), tokens)
            if isinstance(next_plan, MmaPlan):
                return next_plan.prefetch(following.buffer.pointer, PREFETCH_BYTES, past_pipeline=False)
        return NO_PREFETCH

    def _cublas(self, rows: Rows, matrix: Matrix, target: GemmOutput) -> None:
        """Multiplies at large M. With bf16 operands there is no SwiGLU epilogue."""
        workspace, rows = self._workspace, self.transforms.apply(matrix.transform, rows)
        self.smoothing.observe(rows, matrix)
        fp32, add = target.value_bytes == FP32_BYTES, target.epilogue == ADD_RESIDUAL
        may_quantise = add or not fp32 or target.epilogue == STORE_BRANCH  # Logits and routers keep their precision.
        if matrix.fp4 and may_quantise:
            multiply_fp4(workspace, rows, matrix, target)
        elif matrix.w8a8 and may_quantise and (codec := w8a8_codec(workspace.card)):
            multiply_scaled(workspace, self.smoothing, codec, rows, matrix, target, self._dequantised_bytes)
        elif not workspace.card.has_bf16:
            multiply_scaled(workspace, self.smoothing, FP16, rows, matrix, target, self._dequantised_bytes)
        else:
            for part in slices(matrix, self._dequantised_bytes):
                first = target.pointer + part.first_row * target.value_bytes
                part.multiply(workspace, rows, first, target.stride, fp32, add)
