"""The layout of a matrix on the GPU: segments of 16-row strips of tiles. `kernels/formats/` has the bytes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import groupby

import ml_dtypes
import numpy as np

from ninfer_cli.artifact.parameter import Parameter, RowRun, Tensor
from ninfer_cli.artifact.quant import formats
from ninfer_cli.artifact.quant.formats import BF16, DIVISOR_BYTES, NVFP4, Format, round_up, untile_scales
from ninfer_cli.artifact.quant.transforms import Transform
from ninfer_cli.base.errors import NinferError
from ninfer_cli.gpu.device import Bytes
from ninfer_cli.ops.cuda.runtime.workspace import VECTOR, Buffer, ceil_div
from ninfer_cli.ops.cuda.weights.decoders import DECODERS, HEADER_BYTES, TILE_ROW_BYTES

TILE_ROWS = 16
TILE_COLUMNS = 64
SIDE_ROWS = TILE_ROWS // 2
HEADER_TILES = 4


def range_bytes(format: Format, tiles: int) -> int:
    """Returns the size of consecutive tiles with their headers, as `TileRange` in `kernels/formats/tile.cuh` does."""
    return tiles * TILE_ROWS * TILE_ROW_BYTES[format] + ceil_div(tiles, HEADER_TILES) * HEADER_BYTES.get(format, 0)


def tile_bytes(format: Format) -> int:
    """Returns the size of a tile, with its share of a header."""
    return range_bytes(format, HEADER_TILES) // HEADER_TILES


@cache
def staged_bytes(format: Format, rows: int, columns: int) -> int:
    """Returns the bytes that a `RowSource.read` of these rows fills."""
    return format.planes_bytes(rows, columns) + (rows * DIVISOR_BYTES if format == NVFP4 else 0)


@dataclass(frozen=True)
class StoredRows:
    """Rows that go to the GPU as the artifact stores them."""

    run: RowRun

    @property
    def format(self) -> Format:
        return self.run.tensor.format

    @property
    def count(self) -> int:
        return self.run.count

    def read(self, first: int, count: int, out: Bytes) -> tuple[int, ...]:
        if self.format == NVFP4:
            return _read_nvfp4(self.run.tensor, self.run.first + first, count, out)
        return self.run.tensor.read_rows(self.run.first + first, count, out)


def _read_nvfp4(tensor: Tensor, first: int, count: int, out: Bytes) -> tuple[int, ...]:
    """Reads any rows as three plain planes: codes, scales, and the reciprocal of each row's divisor."""
    rows, columns = tensor.shape
    code_bytes, scale_bytes = NVFP4.row_bytes(columns)
    skipped = first % formats.TILE_ROWS
    tiled = np.empty((round_up(skipped + count, formats.TILE_ROWS), scale_bytes), np.uint8)
    tiled_at = NVFP4.plane_offsets(rows, columns)[1] + (first - skipped) * scale_bytes
    tensor.store.read_into(tensor.id, tiled_at, tiled.reshape(-1).data)
    tensor.store.read_into(tensor.id, first * code_bytes, out[: count * code_bytes].data)
    scales_at, factors_at = NVFP4.plane_offsets(count, columns)[1], NVFP4.planes_bytes(count, columns)
    out[scales_at:factors_at] = untile_scales(tiled)[skipped : skipped + count].reshape(-1)
    factors = np.reciprocal(tensor.row_divisors()[first : first + count]).view(np.uint8)
    out[factors_at : factors_at + len(factors)] = factors
    return 0, scales_at, factors_at


@dataclass(frozen=True)
class RoundedRows:
    """Rows that the host rounds to bf16: wider floats, and bindings whose parts do not meet at the edge of a strip."""

    parameter: Parameter
    format: Format = BF16

    @property
    def count(self) -> int:
        return self.parameter.shape[0]

    def read(self, first: int, count: int, out: Bytes) -> tuple[int, ...]:
        values = self.parameter.decode_rows(first, count).reshape(-1)
        out.view(ml_dtypes.bfloat16)[: values.size] = values.astype(np.dtype(ml_dtypes.bfloat16))
        return (0,)


RowSource = StoredRows | RoundedRows


@dataclass(frozen=True)
class PackedRows:
    """Strips made from one source, or from two whose rows are paired: gate on top and up below."""

    sources: tuple[RowSource, ...]
    side_run: int = SIDE_ROWS
    """A single source's rows go to the top and the bottom of strips in turn, this many at a time."""

    @property
    def format(self) -> Format:
        return self.sources[0].format

    @property
    def strip_rows(self) -> int:
        """The rows that each source gives a strip."""
        return TILE_ROWS // len(self.sources)

    @property
    def strips(self) -> int:
        return ceil_div(self.sources[0].count, self.strip_rows)


@dataclass(frozen=True)
class Segment:
    format: Format
    strips: int


@dataclass(frozen=True)
class MatrixShape:
    """The compile-time description of a matrix: K, and the format and strips of each segment of N."""

    columns: int
    segments: tuple[Segment, ...]
    paired: bool = False

    @cached_property
    def strips(self) -> int:
        return sum(segment.strips for segment in self.segments)

    @property
    def rows(self) -> int:
        return self.strips * TILE_ROWS

    @property
    def strip_tiles(self) -> int:
        return ceil_div(self.columns, TILE_COLUMNS)

    def strip_bytes(self, format: Format) -> int:
        return range_bytes(format, self.strip_tiles)

    def segment_bytes(self, segment: Segment) -> int:
        return segment.strips * self.strip_bytes(segment.format)

    @cached_property
    def size(self) -> int:
        return sum(map(self.segment_bytes, self.segments))

    @cached_property
    def _hash(self) -> int:
        return hash((self.columns, self.segments, self.paired))

    def __hash__(self) -> int:
        """Cached, as every eager launch looks its config up by a shape."""
        return self._hash

    @cached_property
    def type_name(self) -> str:
        return self.tuned_type_name([()] * len(self.segments))

    def tuned_type_name(self, tunings: Sequence[Sequence[int]]) -> str:
        """Returns the C++ type, with `tunings` as each segment's further template arguments."""
        segments = (
            f"Segment<{', '.join(map(str, (DECODERS[segment.format], segment.strips, *tuning)))}>"
            for segment, tuning in zip(self.segments, tunings, strict=True)
        )
        return f"Matrix<{self.columns}, {', '.join(segments)}>"


@dataclass(eq=False)
class Matrix:
    shape: MatrixShape
    pieces: tuple[PackedRows, ...]
    outputs: tuple[tuple[int, int], ...]
    """Each parameter's first row and row count. Every one starts a strip."""
    buffer: Buffer = field(init=False)
    following: "Matrix | None" = None
    """The matrix that a pass reads next, as the dry run found. It is prefetched into L2."""
    transform: Transform | None = None
    """The rotation or permutation to apply to its activations first."""
    w8a8: bool = False
    """Whether cuBLAS multiplies it as W8A8."""
    int8_min_tokens: int | None = None
    """The smallest M at which `gemm/mma.cu` takes its activations as INT8."""
    fp4: bool = False
    """Whether `fp4/gemm.cu` multiplies it in place of cuBLAS."""


def stack(parameters: Sequence[Parameter]) -> Matrix:
    """Concatenates the parameters along N."""
    pieces: list[PackedRows] = []
    outputs = []
    for parameter in parameters:
        outputs.append((sum(piece.strips for piece in pieces) * TILE_ROWS, parameter.shape[0]))
        pieces += [PackedRows((source,)) for source in _sources(parameter)]
    return Matrix(_shape(parameters[0], pieces), tuple(pieces), tuple(outputs))


def pair(gate: Parameter, up: Parameter) -> Matrix:
    """Interleaves gate and up in each strip if they are stored alike, so that the GEMM can fuse the SwiGLU."""
    gates, ups = _sources(gate), _sources(up)
    if [(rows.format, rows.count) for rows in gates] != [(rows.format, rows.count) for rows in ups]:
        return stack([gate, up])
    pieces = [PackedRows(sources) for sources in zip(gates, ups, strict=True)]
    return Matrix(_shape(gate, pieces), tuple(pieces), ((0, gate.shape[0]), (SIDE_ROWS, up.shape[0])))


def coalesce(pieces: Iterable[PackedRows]) -> tuple[PackedRows, ...]:
    """Joins pieces whose rows are stored one after another, as a layer's experts are, to load in few reads."""
    joined: list[PackedRows] = []
    for piece in pieces:
        if len(runs := _stored_runs(piece)) == 2 and _follows(runs[0], runs[1], SIDE_ROWS):
            piece = PackedRows((_both(*runs),), side_run=runs[0].count)
        last = joined[-1] if joined else PackedRows(())
        before, runs = _stored_runs(last), _stored_runs(piece)
        alike = runs and (len(before), last.side_run) == (len(runs), piece.side_run)
        if alike and all(_follows(*pair, piece.strip_rows) for pair in zip(before, runs, strict=True)):
            joined[-1] = PackedRows(tuple(map(_both, before, runs)), piece.side_run)
        else:
            joined.append(piece)
    return tuple(joined)


def _stored_runs(piece: PackedRows) -> list[RowRun]:
    """Returns each source's run, or nothing if any source is rounded."""
    runs = [source.run for source in piece.sources if isinstance(source, StoredRows)]
    return runs if len(runs) == len(piece.sources) else []


def _follows(first: RowRun, second: RowRun, whole_rows: int) -> bool:
    """Whether `second` is stored right after `first`, which ends at a multiple of `whole_rows`."""
    adjacent = first.tensor == second.tensor and first.first + first.count == second.first
    return adjacent and first.count % whole_rows == 0


def _both(first: RowRun, second: RowRun) -> StoredRows:
    return StoredRows(RowRun(first.tensor, first.first, first.count + second.count))


def _shape(first: Parameter, pieces: Sequence[PackedRows]) -> MatrixShape:
    runs = groupby(pieces, lambda piece: piece.format)
    segments = tuple(Segment(format, sum(piece.strips for piece in run)) for format, run in runs)
    return MatrixShape(first.shape[1], segments, paired=len(pieces[0].sources) == 2)


def _sources(parameter: Parameter) -> list[RowSource]:
    if parameter.shape[1] % VECTOR:
        raise NinferError(f"{parameter.name} is not a multiple of {VECTOR} columns wide; only --backend cpu can run it")
    runs = parameter.row_runs()
    if runs and all(map(_can_be_packed, runs)) and not any(run.count % TILE_ROWS for run in runs[:-1]):
        return [StoredRows(run) for run in runs]
    return [RoundedRows(parameter)]


def _can_be_packed(run: RowRun) -> bool:
    """The rows of a tile's side must share their divisor."""
    return run.tensor.format in DECODERS and (run.tensor.divisors == 1 or run.first % SIDE_ROWS == 0)
