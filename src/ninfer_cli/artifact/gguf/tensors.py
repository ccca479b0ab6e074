"""Where in a GGUF model's files each tensor lies."""

from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import pairwise
from math import prod

import numpy as np

from ninfer_cli.artifact.gguf.files import FETCH_AGAIN
from ninfer_cli.artifact.gguf.header import DEFAULT_ALIGNMENT, Header, TensorInfo
from ninfer_cli.artifact.ninfer.framing import InputFile
from ninfer_cli.artifact.quant.formats import GGML_TYPES, Floats, Format
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.validate import MalformedError, UnsupportedError, quoted


@dataclass(frozen=True)
class GgufTensor:
    """A tensor whose rows lie one after another in `file`, from byte `offset`."""

    name: str
    shape: tuple[int, ...]
    format: Format
    file: InputFile
    offset: int
    lacks_one: bool = False
    """Whether it is a norm that llama.cpp's converter would have stored plus 1. `values` adds that."""

    @property
    def row_bytes(self) -> int:
        return self.format.size((1, self.shape[-1]))

    @property
    def bytes(self) -> int:
        return prod(self.shape[:-1]) * self.row_bytes

    def rows(self, first: int, count: int) -> "GgufTensor":
        return replace(self, shape=(count, self.shape[-1]), offset=self.offset + first * self.row_bytes)

    def corrupt(self, fault: str) -> NinferError:
        """Make the error for values that no sound file has."""
        return NinferError(f"{self.file.path} is corrupt: {self.name} {fault}; {FETCH_AGAIN}")

    def read_into(self, offset: int, out: memoryview) -> None:
        self.file.read_into(self.offset + offset, out)

    def values(self) -> Floats:
        """Read and decode a small tensor. The result is flat."""
        rows = np.frombuffer(self.file.read(self.offset, self.bytes), np.uint8).reshape(-1, self.row_bytes)
        values = self.format.decode([rows], self.shape[-1]).ravel()
        return values + 1 if self.lacks_one else values


def locate(parts: list[tuple[InputFile, Header]]) -> dict[str, GgufTensor]:
    """Find every tensor, and check that it has a known type, lies within its file and overlaps no other."""
    _check_block_sizes([header for _, header in parts])
    tensors: dict[str, GgufTensor] = {}
    for file, header in parts:
        end = header.data_start
        for entry in sorted(header.entries, key=lambda entry: entry.offset):
            tensor = GgufTensor(entry.name, entry.shape, _format(entry), file, header.data_start + entry.offset)
            if entry.name in tensors:
                raise MalformedError(f"the tensor {quoted(entry.name)} is listed twice")
            if tensor.offset < end:
                raise MalformedError(f"the tensor {quoted(entry.name)} overlaps the one before it")
            tensors[entry.name], end = tensor, tensor.offset + tensor.bytes
        if header.entries and file.size < end:
            raise NinferError(f"{file.path} is cut short: it has {file.size:,} bytes and needs {end:,}; {FETCH_AGAIN}")
    return tensors


def _check_block_sizes(headers: list[Header]) -> None:
    """Refuse a type whose tensors all take other bytes a value than ours: a fork has given its number to other blocks.

    A writer starts each tensor where the last one ends, so the offsets show the sizes. Damage would not be so even.
    """
    alignment = headers[0].metadata.get("general.alignment", DEFAULT_ALIGNMENT)
    sizes = defaultdict(list)
    for header in headers:
        for entry, following in pairwise(sorted(header.entries, key=lambda entry: entry.offset)):
            sizes[entry.type].append((prod(entry.shape), following.offset - entry.offset))
    for type, tensors in sizes.items():
        format, (most, room) = GGML_TYPES.get(type), max(tensors)
        if format is None or not format.block_bytes or len(tensors) < 2:
            continue
        even = all(abs(size - values * room / most) < alignment for values, size in tensors)
        if even and not 0 <= room - most * format.block_bytes / format.group < alignment:
            ours = f"{format.short_name.upper()} has {8 * format.block_bytes / format.group:.4g}"
            raise UnsupportedError(f"a fork's block type {type}, with {8 * room / most:.4g} bits a weight where {ours}")


def _format(entry: TensorInfo) -> Format:
    format = GGML_TYPES.get(entry.type)
    if format is None:
        from gguf import GGMLQuantizationType  # Late: the package is slow to import.

        name = next((known.name for known in GGMLQuantizationType if known == entry.type), entry.type)
        raise UnsupportedError(f"the block type {name} (in {quoted(entry.name)})")
    if not format.holds((1, entry.shape[-1])):
        raise MalformedError(f"the rows of {quoted(entry.name)} are not whole {format.name} blocks")
    return format
