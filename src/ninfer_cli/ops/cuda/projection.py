"""Launches everything that reads a matrix, and the norms between."""

from dataclasses import dataclass
from functools import cache

from ninfer_cli.base.errors import NinferError
from ninfer_cli.gpu.device import NULL, Argument, Gemm, Kernel, Pointer
from ninfer_cli.ops.cuda.inputs import Inputs
from ninfer_cli.ops.cuda.matrices import TILE_COLUMNS, TILE_ROWS, Matrix, Shape, tile_bytes
from ninfer_cli.ops.cuda.routes import Routes
from ninfer_cli.ops.cuda.schedules import KIB, Tiling, main_segment
from ninfer_cli.ops.cuda.workspace import BF16_BYTES, FP32_BYTES, VECTOR, WARP, Buffer, Rows, Workspace, ceil_div

THREADS = 256
"""Of the kernels that only move data."""
DEQUANTISE_WARP_TILES = 2
DEQUANTISED_BYTES_PER_TOKEN = 96 * KIB
"""The room for dequantised rows follows the prefill chunk, so a smaller chunk frees this memory too."""
MOST_DEQUANTISED_STRIPS = 1 << 15

STORE_BF16, STORE_FP32, STORE_SWIGLU, ADD_TO_STREAM = "StoreBf16", "StoreFp32", "StoreSwiglu", "AddToStream"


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
    """If given, `normed` has yet to be divided by the root mean of these. See `kernels/epilogues.cuh`."""


class Projections:
    def __init__(self, workspace: Workspace, routes: Routes) -> None:
        self._workspace = workspace
        self._routes = routes
        self._previous: Matrix | None = None

    def embed(self, inputs: Inputs, last_sampled: Pointer, table: Matrix, norm: Norm) -> Hidden:
        tokens, width = inputs.shape.tokens, table.shape.columns
        if width % TILE_ROWS:
            raise NinferError(
                f"the hidden size {width} is not a multiple of {TILE_ROWS}; only --backend cpu can run it"
            )
        self._previous = None
        residual = self._workspace.scratch("residual", tokens * width * FP32_BYTES)
        # A pass's first kernel does not overlap, so that later ones may read early what previous passes wrote.
        arguments = (table.buffer.pointer, inputs.tokens, last_sampled, residual)
        self._workspace.launch(_embed_kernel(table.shape), (tokens, 1, 1), *arguments, overlap=False)
        return self.normalise(residual, norm, tokens, width)

    def normalise(self, residual: Pointer, norm: Norm, tokens: int, width: int, rows: Pointer = NULL) -> Hidden:
        """With `rows`, only those rows of the residual, which can then not be added to."""
        normed = self._workspace.rows("normed", tokens, width)
        arguments = (residual, rows, norm.factor.pointer, norm.eps, normed.pointer)
        self._workspace.launch(_norm_kernel(width), (tokens, 1, 1), *arguments)
        return Hidden(residual, norm, normed)

    def project(self, hidden: Hidden, matrix: Matrix) -> list[Rows]:
        tokens = hidden.normed.tokens
        output = self._workspace.rows("projected", tokens, matrix.shape.rows)
        if self._is_direct(tokens):
            self._from_stream(hidden, matrix, STORE_BF16, output.pointer, output.stride)
        else:
            self._by_library(hidden.normed, matrix, output.pointer, output.stride, into_stream=False)
        return [Rows(output.pointer + row * BF16_BYTES, tokens, rows, output.stride) for row, rows in matrix.outputs]

    def swiglu(self, hidden: Hidden, matrix: Matrix) -> Rows:
        tokens = hidden.normed.tokens
        (_, width), (up_offset, _) = matrix.outputs
        output = self._workspace.rows("mixed", tokens, width)
        if matrix.shape.paired and self._is_direct(tokens):
            self._from_stream(hidden, matrix, STORE_SWIGLU, output.pointer, output.stride)
        else:
            gate, _ = self.project(hidden, matrix)
            kernel = _swiglu_kernel(width, gate.stride, TILE_ROWS if matrix.shape.paired else VECTOR, up_offset)
            self._workspace.launch(kernel, (ceil_div(width, THREADS * VECTOR), tokens, 1), gate.pointer, output.pointer)
        return output

    def add_projection(self, hidden: Hidden, rows: Rows, matrix: Matrix, norm: Norm) -> Hidden:
        normed = hidden.normed
        if not self._is_direct(rows.tokens):
            self._by_library(rows, matrix, hidden.residual, normed.width, into_stream=True)
            return self.normalise(hidden.residual, norm, normed.tokens, normed.width)
        squares = self._workspace.scratch("squares", rows.tokens * matrix.shape.strips * FP32_BYTES)
        outputs = (hidden.residual, normed.width, norm.factor.pointer, normed.pointer, squares)
        self._directly(rows, matrix, ADD_TO_STREAM, NULL, 0.0, *outputs)
        return Hidden(hidden.residual, norm, normed, squares)

    def logits(self, hidden: Hidden, head: Matrix, first: int, count: int) -> Pointer:
        """[count, head.shape.rows] of fp32, for some rows of the stream."""
        output = self._workspace.scratch("projected", count * head.shape.rows * FP32_BYTES)
        normed = hidden.normed
        rows = Rows(normed.pointer + first * normed.stride * BF16_BYTES, count, normed.width, normed.stride)
        squares = None if hidden.squares is None else hidden.squares + first * normed.width // TILE_ROWS * FP32_BYTES
        self._from_stream(Hidden(NULL, hidden.norm, rows, squares), head, STORE_FP32, output, head.shape.rows)
        return output

    def _is_direct(self, tokens: int) -> bool:
        return tokens <= self._routes.direct_tokens

    def _from_stream(self, hidden: Hidden, matrix: Matrix, epilogue: str, output: Pointer, stride: int) -> None:
        scaling = (hidden.squares or NULL, hidden.norm.eps)
        self._directly(hidden.normed, matrix, epilogue, *scaling, output, stride, NULL, NULL, NULL)

    def _directly(self, rows: Rows, matrix: Matrix, epilogue: str, *epilogue_arguments: Argument) -> None:
        workspace = self._workspace
        if workspace.rehearsing and self._previous is not None:
            self._previous.following = matrix
        self._previous = matrix
        tiling = self._routes.tiling(matrix.shape, rows.tokens)
        splits, token_blocks = tiling.schedule.splits, ceil_div(rows.tokens, tiling.tokens)
        meeting = (NULL, NULL)
        if splits > 1:
            meeting = (
                workspace.scratch("split sums", splits * rows.tokens * matrix.shape.rows * FP32_BYTES),
                workspace.scratch("arrivals", token_blocks * tiling.shares * FP32_BYTES),
            )
        blocks = token_blocks * splits * tiling.shares
        workspace.launch(
            tiling.kernel(epilogue),
            (token_blocks, splits, tiling.shares),
            *(matrix.buffer.pointer, rows.pointer, rows.stride, rows.tokens),
            *epilogue_arguments,
            *meeting,
            *self._upcoming(matrix.following, rows.tokens),
            max(blocks - self._resident_blocks(tiling), 0),
        )

    def _resident_blocks(self, tiling: Tiling) -> int:
        card = self._workspace.card
        return card.multiprocessors * min(tiling.schedule.resident, card.block_shared_bytes // tiling.shared_bytes)

    def _upcoming(self, matrix: Matrix | None, tokens: int) -> tuple[Argument, ...]:
        """The first bytes of each strip that the next projection's rings will not have fetched by themselves."""
        if matrix is None:
            return NULL, 0, 0, 0, 0
        shape, segment = matrix.shape, main_segment(matrix.shape)
        tiling, index = self._routes.tiling(shape, tokens), shape.segments.index(segment)
        ring, strip_bytes = tiling.rings[index], shape.strip_bytes(segment.format)
        skipped = 0
        if self._workspace.card.overlaps and tiling.schedule.prefetch_skip:
            skipped = min(ring.depth * ring.stage_tiles * tile_bytes(segment.format), strip_bytes)
        runs = min(segment.strips, self._resident_blocks(tiling) * ring.block_strips)
        line = tiling.schedule.line_bytes
        lines = min(tiling.schedule.prefetch_kib * KIB // runs, strip_bytes - skipped) // line
        offset = sum(map(shape.segment_bytes, shape.segments[:index])) + skipped
        return matrix.buffer.pointer + offset, runs if lines else 0, lines, strip_bytes, line

    def _by_library(self, rows: Rows, matrix: Matrix, output: Pointer, stride: int, into_stream: bool) -> None:
        """Dequantise as many strips as there is room for, multiply by them, and repeat."""
        workspace, shape = self._workspace, matrix.shape
        padded = shape.strip_tiles * TILE_COLUMNS
        strip_bytes = TILE_ROWS * padded * BF16_BYTES
        room = workspace.limits.pass_tokens * DEQUANTISED_BYTES_PER_TOKEN // strip_bytes
        step = ceil_div(shape.strips, ceil_div(shape.strips, min(max(room, 1), MOST_DEQUANTISED_STRIPS)))
        dense = workspace.scratch("dequantised", step * strip_bytes)
        for first in range(0, shape.strips, step):
            strips = min(step, shape.strips - first)
            grid = (ceil_div(shape.strip_tiles, THREADS // WARP * DEQUANTISE_WARP_TILES), strips, 1)
            workspace.launch(_dequantise_kernel(shape), grid, matrix.buffer.pointer, first, dense)
            workspace.gemm(
                Gemm(
                    tokens=rows.tokens,
                    rows=strips * TILE_ROWS,
                    columns=shape.columns,
                    x=rows.pointer,
                    x_stride=rows.stride,
                    weights=dense,
                    weights_stride=padded,
                    y=output + first * TILE_ROWS * (FP32_BYTES if into_stream else BF16_BYTES),
                    y_stride=stride,
                    y_is_fp32=into_stream,
                    accumulate=into_stream,
                )
            )


@cache
def _embed_kernel(shape: Shape) -> Kernel:
    return Kernel.of("embed", THREADS, Weights=shape.type_name())


@cache
def _dequantise_kernel(shape: Shape) -> Kernel:
    return Kernel.of("dequantise", THREADS, Weights=shape.type_name(), WARP_TILES=DEQUANTISE_WARP_TILES)


@cache
def _norm_kernel(width: int) -> Kernel:
    return Kernel.of("rms_norm", THREADS, THREADS // WARP * FP32_BYTES, WIDTH=width)


@cache
def _swiglu_kernel(width: int, stride: int, gate_step: int, up_offset: int) -> Kernel:
    return Kernel.of("swiglu", THREADS, WIDTH=width, STRIDE=stride, GATE_STEP=gate_step, UP_OFFSET=up_offset)
