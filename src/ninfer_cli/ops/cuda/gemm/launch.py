"""Launches everything that reads a matrix, and the norms between."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from ninfer_cli.artifact.quant.transforms import Rotation
from ninfer_cli.base.errors import NinferError
from ninfer_cli.gpu.device import NULL, Argument, Kernel, Pointer
from ninfer_cli.ops.cuda.gemm.configs.select import (
    CUBLAS_ABOVE,
    LAST_MMA_BUCKET,
    M_SUB_BUCKETS,
    GemmOperation,
    GemmPlan,
    shrink_tile_m,
    with_int8,
)
from ninfer_cli.ops.cuda.gemm.configs.wgmma import WgmmaPlan
from ninfer_cli.ops.cuda.gemm.cublas import slices
from ninfer_cli.ops.cuda.gemm.fp4 import multiply_fp4
from ninfer_cli.ops.cuda.gemm.tiling import (
    ADD_RESIDUAL,
    NO_PREFETCH,
    STORE_BF16,
    STORE_FP32,
    STORE_FP32_NO_NORM,
    STORE_SWIGLU,
    L2Prefetch,
    MmaPlan,
    int8_tile_bytes,
    mma_kernel,
)
from ninfer_cli.ops.cuda.gemm.transforms import NO_INT8, Int8Inputs, Transforms
from ninfer_cli.ops.cuda.gemm.w8a8 import Target, multiply_w8a8
from ninfer_cli.ops.cuda.gemm.wgmma import WgmmaLauncher
from ninfer_cli.ops.cuda.runtime.dispatch import Dispatcher
from ninfer_cli.ops.cuda.runtime.inputs import Inputs
from ninfer_cli.ops.cuda.runtime.scratch import Scratch
from ninfer_cli.ops.cuda.runtime.workspace import (
    BF16_BYTES,
    FP32_BYTES,
    VECTOR,
    WARP,
    Buffer,
    Rows,
    Workspace,
    ceil_div,
)
from ninfer_cli.ops.cuda.weights.layout import SIDE_ROWS, TILE_ROWS, Matrix, MatrixShape

THREADS = 256
"""Of the kernels that only move data."""
DEQUANTISED_BYTES_PER_TOKEN = 96 << 10
"""The room for dequantised rows follows the prefill chunk, so a smaller chunk frees this memory too."""
MAX_DEQUANTISED_BYTES = 176 << 20
PREFETCH_BYTES = 3 << 20
"""What a projection brings into L2 ahead of time: about as much as the bus moves while a kernel wakes.
Fetching more during attention and DeltaNet gains nothing on an H100."""


@dataclass(frozen=True)
class Norm:
    factor: Buffer
    eps: float


@dataclass(frozen=True)
class Hidden:
    residual: Pointer
    """fp32, shaped like `normed`."""
    norm: Norm
    normed: Rows
    squares: Pointer | None = None
    """If given, `normed` has yet to be divided by the root mean of these. See `kernels/gemm/epilogues.cuh`."""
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
        self._hopper = WgmmaLauncher(workspace)
        self.transforms = Transforms(workspace)

    def embed(self, inputs: Inputs, upcoming: Pointer, table: Matrix, norm: Norm) -> Hidden:
        tokens, width = inputs.shape.tokens, table.shape.columns
        if width % TILE_ROWS:
            raise NinferError(
                f"the hidden size {width} is not a multiple of {TILE_ROWS}; only --backend cpu can run it"
            )
        self._previous = None
        residual = self._workspace.scratch(Scratch.RESIDUAL, tokens * width * FP32_BYTES)
        # A pass's first kernel does not overlap, so that later ones may read early what previous passes wrote.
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
        table: Matrix,
        tokens: Pointer,
        count: int,
        upcoming: Pointer,
        output: Pointer,
        following: bool = False,
        pdl: bool = True,
    ) -> None:
        """The table's row, in fp32, for each `Token` or for the one that follows it."""
        if not isinstance(table.transform, Rotation | None):
            raise NinferError(f"a table of tokens has {table.transform.role}; only --backend cpu can run it")
        width = table.shape.columns
        stored = output if table.transform is None else self.transforms.rotated_rows(count, width)
        arguments = (table.buffer.pointer, tokens, int(following), upcoming, stored)
        self._workspace.launch(_embed_kernel(table.shape), (count, 1, 1), *arguments, pdl=pdl)
        if table.transform is not None:
            self.transforms.unrotate(table.transform, count, width, output)

    def select(self, hidden: Hidden, rows: Pointer, count: int, residual: Pointer = NULL) -> Hidden:
        """The listed rows of the stream. They can be added to only if they are given a `residual` of their own."""
        normed = self._workspace.rows(Scratch.NORMED, count, hidden.normed.width)
        self._normalise(hidden.residual, hidden.norm, normed, rows, residual)
        return Hidden(residual, hidden.norm, normed)

    def start_residual(self, rows: Rows, matrix: Matrix, norm: Norm) -> Hidden:
        """A new stream that holds `matrix rows`."""
        residual = self._workspace.scratch(Scratch.RESIDUAL, rows.tokens * matrix.shape.rows * FP32_BYTES)
        self.store(Hidden(NULL, norm, rows), matrix, STORE_FP32_NO_NORM, residual)
        return self._normalise(residual, norm, self._workspace.rows(Scratch.NORMED, rows.tokens, matrix.shape.rows))

    def linear(self, hidden: Hidden, matrix: Matrix) -> list[Rows]:
        tokens = hidden.normed.tokens
        output = self._workspace.rows(Scratch.LINEAR_OUTPUT, tokens, matrix.shape.rows)
        self.store(hidden, matrix, STORE_BF16, output.pointer)
        return [Rows(output.pointer + row * BF16_BYTES, tokens, rows, output.stride) for row, rows in matrix.outputs]

    def swiglu(self, hidden: Hidden, matrix: Matrix) -> Rows:
        tokens = hidden.normed.tokens
        (_, width), (up_offset, _) = matrix.outputs
        output = self._workspace.rows(Scratch.ACTIVATIONS, tokens, width)
        if not matrix.shape.paired:
            gate, _ = self.linear(hidden, matrix)
            self._gate(gate.pointer, gate.stride, VECTOR, up_offset, output)
        elif isinstance(plan := self._route(matrix, tokens), WgmmaPlan):
            inputs = self._swizzled(self.scaled(hidden), hidden.swizzled, matrix)
            swizzled = self._hopper.room(Scratch.ACTIVATIONS_SWIZZLED, output)
            self._hopper.store(inputs, tokens, matrix, plan, STORE_SWIGLU, output.pointer, width, swizzled)
            return replace(output, swizzled=swizzled)
        elif plan:
            self._from_stream(hidden, matrix, plan, STORE_SWIGLU, output.pointer, output.stride)
        elif matrix.w8a8 or matrix.fp4:
            self._narrow(self.scaled(hidden), matrix, Target(STORE_SWIGLU, output.pointer, width, BF16_BYTES))
        else:
            normed = self.transforms.apply(matrix.transform, self.scaled(hidden))
            for part in slices(matrix, self._room):
                pairs = self._workspace.rows(Scratch.LINEAR_OUTPUT, tokens, part.rows)
                part.multiply(self._workspace, normed, pairs.pointer, pairs.stride, fp32=False)
                columns = Rows(output.pointer + part.first_row // 2 * BF16_BYTES, tokens, part.rows // 2, width)
                self._gate(pairs.pointer, pairs.stride, TILE_ROWS, SIDE_ROWS, columns)
        return output

    def add_linear(self, hidden: Hidden, rows: Rows, matrix: Matrix, norm: Norm) -> Hidden:
        normed, plan = hidden.normed, self._route(matrix, rows.tokens)
        if plan is None:
            self._by_library(rows, matrix, hidden.residual, ADD_RESIDUAL)
            return self._normalise(hidden.residual, norm, normed)
        if isinstance(plan, WgmmaPlan):
            inputs = self._swizzled(rows, rows.swizzled, matrix)
            swizzled = self._hopper.add(inputs, matrix, plan, hidden.residual, norm.factor.pointer, norm.eps, normed)
            return Hidden(hidden.residual, norm, normed, swizzled=swizzled)
        squares = self._workspace.scratch(Scratch.SQUARES, rows.tokens * matrix.shape.strips * FP32_BYTES)
        outputs = (hidden.residual, normed.width, norm.factor.pointer, normed.pointer, squares)
        self._directly(rows, matrix, plan, ADD_RESIDUAL, NULL, 0.0, *outputs)
        return Hidden(hidden.residual, norm, normed, squares)

    def logits(self, hidden: Hidden, head: Matrix, first: int, count: int) -> Pointer:
        """[count, head.shape.rows] of fp32, for rows of the stream that have not been projected yet."""
        output = self._workspace.scratch(Scratch.LINEAR_OUTPUT, count * head.shape.rows * FP32_BYTES)
        self.store(hidden.rows(first, count), head, STORE_FP32, output)
        return output

    def _normalise(
        self, residual: Pointer, norm: Norm, normed: Rows, rows: Pointer = NULL, copy: Pointer = NULL
    ) -> Hidden:
        arguments = (residual, rows, norm.factor.pointer, norm.eps, normed.pointer, copy)
        self._workspace.launch(_norm_kernel(normed.width), (normed.tokens, 1, 1), *arguments)
        return Hidden(residual, norm, normed)

    def store(self, hidden: Hidden, matrix: Matrix, epilogue: str, output: Pointer) -> None:
        tokens = hidden.normed.tokens
        if isinstance(plan := self._route(matrix, tokens), WgmmaPlan):
            inputs = self._swizzled(self.scaled(hidden), hidden.swizzled, matrix)
            self._hopper.store(inputs, tokens, matrix, plan, epilogue, output, matrix.shape.rows)
        elif plan:
            self._from_stream(hidden, matrix, plan, epilogue, output, matrix.shape.rows)
        else:
            self._by_library(self.scaled(hidden), matrix, output, epilogue)

    def scaled(self, hidden: Hidden) -> Rows:
        """The normalised stream, with nothing left for its reader to divide by. `hidden` stays as it is."""
        normed = hidden.normed
        if hidden.squares is None:
            # Calibration changes the route before this one without another rehearsal.
            self._workspace.rows(Scratch.SCALED, min(normed.tokens, LAST_MMA_BUCKET), normed.width)
            return normed
        rows = self._workspace.rows(Scratch.SCALED, normed.tokens, normed.width)
        return self._normalise(hidden.residual, hidden.norm, rows).normed

    def _swizzled(self, rows: Rows, swizzled: Pointer | None, matrix: Matrix) -> Pointer:
        if matrix.transform is not None:
            rows, swizzled = self.transforms.apply(matrix.transform, rows), None
        return self._hopper.arrange(rows, swizzled)

    def _gate(self, gates: Pointer, stride: int, gate_step: int, up_offset: int, output: Rows) -> None:
        grid = (ceil_div(output.width, THREADS * VECTOR), output.tokens, 1)
        arguments = (gates, stride, output.width, output.pointer, output.stride)
        self._workspace.launch(_swiglu_kernel(gate_step, up_offset), grid, *arguments)

    def _route(self, matrix: Matrix, tokens: int) -> GemmPlan:
        if self._workspace.in_dry_run:
            if self._previous is not None and self._previous is not matrix:
                self._previous.following = matrix
            self._previous = matrix
        route = self._dispatcher.pick(GemmOperation(matrix.shape), tokens)
        if isinstance(route, WgmmaPlan) and matrix.w8a8 and tokens > CUBLAS_ABOVE:
            return None  # That kernel has no 8-bit form.
        return route and shrink_tile_m(self._workspace.card, route, self._dispatcher.round_up(tokens, M_SUB_BUCKETS))

    def _from_stream(
        self, hidden: Hidden, matrix: Matrix, plan: MmaPlan, epilogue: str, output: Pointer, stride: int
    ) -> None:
        scaling = (hidden.squares or NULL, hidden.norm.eps)
        self._directly(hidden.normed, matrix, plan, epilogue, *scaling, output, stride, NULL, NULL, NULL)

    def _directly(self, rows: Rows, matrix: Matrix, plan: MmaPlan, epilogue: str, *its_arguments: Argument) -> None:
        workspace, codes = self._workspace, NO_INT8
        if matrix.int8_min_tokens and rows.tokens >= matrix.int8_min_tokens and epilogue != STORE_FP32:
            plan = with_int8(workspace.card, plan, self._dispatcher.round_up(rows.tokens, M_SUB_BUCKETS))
            codes = self._room_for_bytes(plan, rows.tokens)
        rows = self.transforms.apply(matrix.transform, rows, codes)
        split_k, token_blocks = plan.config.split_k, ceil_div(rows.tokens, plan.config.tile_m)
        meeting = (NULL, NULL)
        if split_k > 1:
            meeting = (
                workspace.scratch(Scratch.SPLIT_K_SUMS, split_k * rows.tokens * matrix.shape.rows * FP32_BYTES),
                workspace.scratch(Scratch.SPLIT_K_COUNTERS, token_blocks * plan.blocks_n * FP32_BYTES),
            )
        workspace.launch(
            mma_kernel(plan, epilogue),
            (token_blocks, split_k, plan.blocks_n),
            *(matrix.buffer.pointer, rows.pointer, rows.stride, rows.tokens),
            *its_arguments,
            *meeting,
            *self._prefetch(matrix, plan, rows.tokens),
            *(plan.wave, codes.pointer),
        )

    def _room_for_bytes(self, plan: MmaPlan, tokens: int) -> Int8Inputs:
        tile_m, bits = plan.config.tile_m, max(pipeline.code_bits for pipeline in plan.pipelines)
        size = ceil_div(tokens, tile_m) * plan.shape.strip_tiles * int8_tile_bytes(tile_m)
        return Int8Inputs(self._workspace.scratch(Scratch.INT8_INPUTS, size), tile_m, bits)

    def _prefetch(self, matrix: Matrix, plan: MmaPlan, tokens: int) -> L2Prefetch:
        """What comes after the rings if they are filled early, and otherwise the start of the next projection."""
        if plan.pdl:
            return plan.lines(matrix.buffer.pointer, PREFETCH_BYTES, past_pipeline=True)
        if following := matrix.following:
            route = self._dispatcher.pick(GemmOperation(following.shape), tokens)
            if isinstance(route, MmaPlan):
                return route.lines(following.buffer.pointer, PREFETCH_BYTES, past_pipeline=False)
        return NO_PREFETCH

    @property
    def _room(self) -> int:
        """For the rows that the library is given at a time."""
        return min(self._workspace.config.pass_tokens * DEQUANTISED_BYTES_PER_TOKEN, MAX_DEQUANTISED_BYTES)

    def _narrow(self, rows: Rows, matrix: Matrix, target: Target) -> None:
        rows = self.transforms.apply(matrix.transform, rows)
        if matrix.fp4:
            multiply_fp4(self._workspace, rows, matrix, target)
        else:
            multiply_w8a8(self._workspace, rows, matrix, target, self._room)

    def _by_library(self, rows: Rows, matrix: Matrix, output: Pointer, epilogue: str) -> None:
        fp32 = epilogue != STORE_BF16
        value_bytes = FP32_BYTES if fp32 else BF16_BYTES
        if (matrix.w8a8 or matrix.fp4) and epilogue in (
            STORE_BF16,
            ADD_RESIDUAL,
        ):  # Logits and routers keep their precision.
            self._narrow(rows, matrix, Target(epilogue, output, matrix.shape.rows, value_bytes))
            return
        rows = self.transforms.apply(matrix.transform, rows)
        for part in slices(matrix, self._room):
            first = output + part.first_row * value_bytes
            part.multiply(self._workspace, rows, first, matrix.shape.rows, fp32, add=epilogue == ADD_RESIDUAL)


@cache
def _embed_kernel(shape: MatrixShape) -> Kernel:
    return Kernel.of("residual/embed", THREADS, Weights=shape.type_name())


@cache
def _norm_kernel(width: int) -> Kernel:
    return Kernel.of("residual/rms_norm", THREADS, THREADS // WARP * FP32_BYTES, WIDTH=width)


@cache
def _swiglu_kernel(gate_step: int, up_offset: int) -> Kernel:
    return Kernel.of("gemm/swiglu", THREADS, GATE_STEP=gate_step, UP_OFFSET=up_offset)
