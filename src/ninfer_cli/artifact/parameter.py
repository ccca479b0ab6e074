"""Stored tensors, and the model parameters that are cut from them."""

from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.artifact.quant.formats import (
    BLOCK_SCALE,
    CONTIGUOUS,
    DIVISOR_BYTES,
    TILE_ROWS,
    Floats,
    Format,
    round_up,
)
from ninfer_cli.artifact.quant.transforms import Transform

Writable: TypeAlias = memoryview | bytearray | NDArray[Any]

DECODE_BLOCK = 1 << 20
"""The number of values that are decoded at a time, which keeps temporary arrays small."""


class Store(Protocol):
    """The source of the bytes of an artifact's tensors and resources. It is thread-safe."""

    def require(self, id: str) -> None:
        """Refuse now if the object cannot be read later."""
        return

    def read_into(self, id: str, offset: int, out: memoryview) -> None:
        """Fill `out` with a tensor's bytes from `offset` on."""

    def resource(self, id: str) -> bytes: ...

    def close(self) -> None:
        return


@dataclass(frozen=True)
class Tensor:
    """One stored object. It can be read for as long as its artifact is open."""

    id: str
    shape: tuple[int, ...]
    format: Format
    store: Store = field(repr=False)
    divisors: int = 1

    def rows_bytes(self, count: int) -> int:
        """The buffer size that `read_rows` needs for this many rows."""
        return self.format.planes_bytes(count, self.shape[1])

    def read_rows(self, first: int, count: int, out: Writable) -> tuple[int, ...]:
        """Read the stored bytes of a matrix's rows into `out`, plane by plane, and return where each plane starts.

        Safe to call from several threads. Block-scaled matrices are read in whole tiles of rows.
        """
        rows, columns = self.shape
        if not 0 <= first <= first + count <= rows:
            raise ValueError(f"rows {first}..{first + count} are outside {self.id}, which has {rows}")
        if self.format.layout == BLOCK_SCALE and (first % TILE_ROWS or count % TILE_ROWS):
            raise ValueError(f"{self.format.name} is read in multiples of {TILE_ROWS} rows")
        view = (out.data if isinstance(out, np.ndarray) else memoryview(out)).cast("B")
        if len(view) < self.rows_bytes(count):
            raise ValueError(f"{count} rows of {self.id} need {self.rows_bytes(count)} bytes, not {len(view)}")
        starts, sizes = self.format.plane_offsets(count, columns), self.format.row_bytes(columns)
        self._fill_planes(first, count, [view[at : at + count * size] for at, size in zip(starts, sizes, strict=True)])
        return starts

    def decode_into(self, begin: int, out: Floats) -> None:
        """Fill the flat array `out` with the values from `begin` on, counted in C order."""
        end = begin + len(out)
        for start in range(begin, end, DECODE_BLOCK):
            stop = min(start + DECODE_BLOCK, end)
            out[start - begin : stop - begin] = self._decode(start, stop)

    def _fill_planes(self, first: int, count: int, planes: list[memoryview]) -> None:
        sources, sizes = self.format.plane_offsets(*self.shape), self.format.row_bytes(self.shape[1])
        for source, size, plane in zip(sources, sizes, planes, strict=True):
            if size and count:
                self.store.read_into(self.id, source + first * size, plane)

    def _decode(self, begin: int, end: int) -> Floats:
        if self.format.layout == CONTIGUOUS:
            word = self.format.bits // 8
            data = np.empty((end - begin) * word, np.uint8)
            self.store.read_into(self.id, begin * word, data.data)
            return self.format.decode([data[None]], end - begin).ravel()
        columns = self.shape[1]
        step = TILE_ROWS if self.format.layout == BLOCK_SCALE else 1
        first = begin // (step * columns) * step
        count = round_up(end, step * columns) // columns - first
        data = np.empty(self.rows_bytes(count), np.uint8)
        offsets = self.read_rows(first, count, data)
        sizes = self.format.row_bytes(columns)
        planes = [data[at : at + count * size].reshape(count, size) for at, size in zip(offsets, sizes, strict=True)]
        values = self.format.decode(planes, columns)
        if self.format.layout == BLOCK_SCALE:
            values /= self.row_divisors()[first : first + count, None]
        return values.ravel()[begin - first * columns : end - first * columns]

    def row_divisors(self) -> Floats:
        """Read the global divisor of each row of a block-scaled matrix."""
        data = np.empty(self.divisors * DIVISOR_BYTES, np.uint8)
        self.store.read_into(self.id, self.format.planes_bytes(*self.shape), data.data)
        return np.repeat(data.view("<f4"), self.shape[0] // self.divisors)


@dataclass(frozen=True)
class RowRun:
    """Consecutive whole rows of a stored matrix."""

    tensor: Tensor
    first: int
    count: int


class TensorPart(NamedTuple):
    """Values `begin` to `end` of a flattened tensor."""

    tensor: Tensor
    begin: int
    end: int


@dataclass(frozen=True)
class Parameter:
    """A model's weight: its parts, joined and reshaped. Two bindings of the same stored values are equal."""

    name: str = field(compare=False)
    shape: tuple[int, ...]
    parts: tuple[TensorPart, ...]
    transform: Transform | None = None
    """The transform that the input needs before the stored values multiply it."""
    allows_a8: bool | None = field(default=False, compare=False)
    """Whether all its uses permit 8-bit activations. None if the file neither permits nor forbids them."""

    @property
    def stored(self) -> "Parameter":
        """This parameter without its transform, for a backend that transforms the input itself."""
        return replace(self, transform=None)

    @property
    def stored_bytes(self) -> int:
        """The bytes that this parameter takes in the file, counting its share of each tensor."""
        return sum(
            tensor.format.size(tensor.shape, tensor.divisors) * (end - begin) // prod(tensor.shape)
            for tensor, begin, end in self.parts
        )

    def decode(self) -> Floats:
        """Decode all values with the transform folded in, so that they multiply the untransformed input."""
        return self._folded(self._decode(0, prod(self.shape)).reshape(self.shape))

    def decode_rows(self, first: int, count: int) -> Floats:
        """`decode()[first : first + count]`, reading only those rows."""
        if not 0 <= first <= first + count <= self.shape[0]:
            raise ValueError(f"rows {first}..{first + count} are outside {self.name}, which has {self.shape[0]}")
        width = prod(self.shape[1:])
        return self._folded(self._decode(first * width, (first + count) * width).reshape(count, *self.shape[1:]))

    def row_runs(self) -> tuple[RowRun, ...] | None:
        """Return the parts as runs of rows, or None unless each is whole rows with this matrix's column count."""
        if len(self.shape) != 2:
            return None
        columns = self.shape[1]
        if any(tensor.shape[1:] != (columns,) or begin % columns or end % columns for tensor, begin, end in self.parts):
            return None
        return tuple(RowRun(tensor, begin // columns, (end - begin) // columns) for tensor, begin, end in self.parts)

    def _folded(self, rows: Floats) -> Floats:
        return rows if self.transform is None else self.transform.undo(rows)

    def _decode(self, begin: int, end: int) -> Floats:
        values = np.empty(end - begin, np.float32)
        position = 0
        for part in self.parts:
            start, stop = max(begin, position), min(end, position + part.end - part.begin)
            if start < stop:
                part.tensor.decode_into(part.begin + start - position, values[start - begin : stop - begin])
            position += part.end - part.begin
        return values
