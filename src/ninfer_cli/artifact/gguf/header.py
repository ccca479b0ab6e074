"""Parses the header of one GGUF file, which is untrusted: its metadata, and the list of its tensors.

`gguf.GGUFReader` is too slow for every start: on a vocabulary of 248,320 tokens it takes 17.3 s of CPU, against 0.23 s.
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ninfer_cli.artifact.quant.formats import round_up
from ninfer_cli.base.validate import MAX_SIZE, MalformedError, UnsupportedError, quoted

MAGIC = b"GGUF"
VERSIONS = (2, 3)
MAX_HEADER_BYTES = 32 << 20
"""This is three times what a vocabulary of 248,320 tokens takes."""
MAX_ENTRIES = 1 << 16
"""The limit on keys, and on tensors."""
MAX_ITEMS = 1 << 22
"""The limit on the items of all arrays together."""
MAX_DIMENSIONS = 4
DEFAULT_ALIGNMENT = 32

_STRING, _ARRAY = 8, 9
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
"""The `struct` code of each other type of value."""
_LENGTH = struct.Struct("<Q")


class EndedError(Exception):
    """The header goes on past the bytes that were given."""


class VersionError(Exception):
    """The file has the unsupported version or byte order that the message names."""


@dataclass(frozen=True)
class TensorInfo:
    name: str
    shape: tuple[int, ...]
    """The dimensions, outermost first as in NumPy. The file lists them in reverse."""
    type: int
    offset: int
    """The offset in bytes from the header's `data_start`."""


@dataclass(frozen=True)
class Header:
    version: int
    metadata: dict[str, Any]
    """The values are numbers, strings and lists of either."""
    entries: tuple[TensorInfo, ...]
    data_start: int


def parse_header(data: bytes, more: Callable[[], bytes] = bytes, file_size: int = MAX_SIZE) -> Header:
    """Parse a file's first bytes. Raises `EndedError`, `VersionError`, `MalformedError` or `UnsupportedError`.

    `more` is called when the header goes on, and gives the next bytes or none. A count or a length that passes a limit
    is damage only if a file of `file_size` bytes cannot hold it.
    """
    cursor = _Cursor(data, more, file_size)
    if cursor.take(len(MAGIC)) != MAGIC:
        raise MalformedError("it does not start with 'GGUF'")
    version = cursor.number("I")
    if version not in VERSIONS:
        swapped = int.from_bytes(version.to_bytes(4, "little"), "big")
        raise VersionError("big-endian GGUF" if swapped in VERSIONS else f"GGUF version {version}")
    tensors, keys = cursor.count("tensors", MAX_ENTRIES), cursor.count("keys", MAX_ENTRIES)
    metadata = {}
    for _ in range(keys):
        key = cursor.string()
        if key in metadata:
            raise MalformedError(f"the key {quoted(key)} appears twice")
        metadata[key] = cursor.value(key)
    alignment = metadata.get("general.alignment", DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise MalformedError(f"general.alignment must be a power of two, not {quoted(alignment)}")
    entries = tuple(_entry(cursor, alignment) for _ in range(tensors))
    return Header(version, metadata, entries, round_up(cursor.position, alignment))


class _Cursor:
    def __init__(self, data: bytes, more: Callable[[], bytes], file_size: int) -> None:
        self.position = 0
        self._data, self._more, self._file_size = data, more, file_size
        self._items = 0

    def take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        if self.position > len(self._data):
            self._reach(self.position)
        return self._data[start : self.position]

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def count(self, what: str, most: int, earlier: int = 0) -> int:
        """Read a count. `most` limits its sum with the `earlier` ones."""
        count: int = self.number("Q")
        if count > self._file_size:
            raise MalformedError(f"it claims {count:,} {what}, more than the file has bytes")
        if earlier + count > most:
            raise UnsupportedError(f"more than {most:,} {what}")
        return count

    def string(self) -> str:
        return self._strings(1)[0]

    def value(self, key: str) -> Any:
        type = self.number("I")
        if type != _ARRAY:
            return self._values(key, type, 1)[0]
        type, count = self.number("I"), self.count("array items", MAX_ITEMS, self._items)
        self._items += count
        return self._values(key, type, count)

    def _reach(self, end: int) -> tuple[bytes, int]:
        """Read on until the data has `end` bytes. Returns the data and its length."""
        while len(self._data) < end:
            if MAX_HEADER_BYTES < end <= self._file_size:
                raise UnsupportedError(f"a header of more than {MAX_HEADER_BYTES:,} bytes")
            if end > self._file_size or not (piece := self._more()):
                raise EndedError
            self._data += piece
        return self._data, len(self._data)

    def _values(self, key: str, type: int, count: int) -> list[Any]:
        if type == _STRING:
            return self._strings(count)
        if type == _ARRAY:
            raise UnsupportedError(f"arrays within an array ({quoted(key)})")
        if type not in _NUMBERS:
            raise MalformedError(f"{quoted(key)} has the unknown type {type}")
        code = f"<{_NUMBERS[type]}"
        values: list[Any] = np.frombuffer(self.take(count * struct.calcsize(code)), code).tolist()
        return values

    def _strings(self, count: int) -> list[str]:
        """Opening a file spends nearly all its time here, so the loop inlines `take`."""
        data, size, end, strings = self._data, len(self._data), self.position, []
        try:
            for _ in range(count):
                if (start := end + 8) > size:
                    data, size = self._reach(start)
                if (end := start + _LENGTH.unpack_from(data, end)[0]) > size:
                    data, size = self._reach(end)
                strings.append(data[start:end].decode())
        except UnicodeDecodeError:
            raise MalformedError(f"the string at byte {start:,} is not UTF-8") from None
        self.position = end
        return strings


def _entry(cursor: _Cursor, alignment: int) -> TensorInfo:
    name = cursor.string()
    if (dimensions := cursor.number("I")) > MAX_DIMENSIONS:
        raise MalformedError(f"it claims {dimensions:,} dimensions for {quoted(name)}")
    shape = tuple(cursor.number("Q") for _ in range(dimensions))[::-1] or (1,)  # A scalar has no dimensions.
    entry = TensorInfo(name, shape, cursor.number("I"), cursor.number("Q"))
    if 0 in shape:
        raise MalformedError(f"the tensor {quoted(name)} is empty")
    if entry.offset % alignment:
        raise MalformedError(f"the tensor {quoted(name)} does not start at a multiple of {alignment}")
    return entry
