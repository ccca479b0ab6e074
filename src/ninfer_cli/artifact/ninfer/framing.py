"""The files of an artifact: their headers, and the payload that runs through them."""

import os
import stat
import struct
import threading
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import accumulate
from pathlib import Path

from ninfer_cli.artifact.ninfer.directory import Directory, PayloadLayout
from ninfer_cli.artifact.ninfer.directory_json import parse_directory
from ninfer_cli.artifact.quant.formats import round_up
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.validate import MalformedError, quoted

VERSION = 3
ENTRY_MAGIC = b"NINFER\0" + bytes([VERSION])
PART_MAGIC = b"NINPRT\0" + bytes([VERSION])
HEADER = struct.Struct("<8sQ16s")
"""The fields are the magic, the directory's length (or a continuation's index), and the artifact's id."""
PAGE = 4096
"""A file's payload starts at a multiple of this."""
MAX_DIRECTORY_BYTES = 128 << 20
MAX_RESOURCE_BYTES = 256 << 20

_FETCH_AGAIN = "download or convert it again"
_FOREIGN = {
    b"version ": "it is a Git LFS pointer; fetch the real file with `git lfs pull`",
    PART_MAGIC[:-1]: "it is a continuation; name the artifact's first file",
}


def split_range(starts: list[int], offset: int, size: int) -> Iterator[tuple[int, int, int]]:
    """Split a payload range into (file, offset in its payload, bytes). `starts` ends with the total size."""
    index, end = bisect_right(starts, offset) - 1, offset + size
    while offset < end:
        stop = min(end, starts[index + 1])
        yield index, offset - starts[index], stop - offset
        index, offset = index + 1, stop


class InputFile:
    """A regular file that several threads can read at once."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._seeking = threading.Lock()
        try:
            if not stat.S_ISREG(path.stat().st_mode):
                raise NinferError(f"cannot read {path}: it is not a regular file")
            self._file = path.open("rb", buffering=0)
            self.size = os.fstat(self._file.fileno()).st_size
        except OSError as error:
            raise NinferError(f"cannot read {path}: {error.strerror}") from None

    def read_into(self, offset: int, out: memoryview) -> None:
        done = 0
        while done < len(out):
            try:
                count = self._read_some(offset + done, out[done:])
            except OSError as error:
                raise NinferError(f"cannot read {self.path}: {error.strerror}") from None
            if not count:
                raise NinferError(f"{self.path} became shorter while it was being read; {_FETCH_AGAIN}")
            done += count

    def read(self, offset: int, size: int) -> bytes:
        data = bytearray(size)
        self.read_into(offset, memoryview(data))
        return bytes(data)

    def require_size(self, size: int, *, exactly: bool = False) -> None:
        """Refuse a file that is too short or, with `exactly`, too long."""
        if self.size < size:
            raise NinferError(
                f"{self.path} is cut short: it has {self.size:,} bytes and needs {size:,}; {_FETCH_AGAIN}"
            )
        if exactly and self.size > size:
            raise NinferError(f"{self.path} is corrupt: it has {self.size:,} bytes instead of {size:,}; {_FETCH_AGAIN}")

    def close(self) -> None:
        self._file.close()

    def _read_some(self, offset: int, out: memoryview) -> int | None:
        if hasattr(os, "preadv"):
            return os.preadv(self._file.fileno(), [out], offset)
        with self._seeking:
            self._file.seek(offset)
            return self._file.readinto(out)


class FileStore:
    """The `Store` of a `.ninfer` model. A missing continuation is an error only when something reads from it."""

    def __init__(self, path: Path, first_file: InputFile | None = None) -> None:
        self.path = path
        with ExitStack() as stack:
            entry = stack.enter_context(closing(first_file or InputFile(path)))
            length, artifact_id = _entry_header(entry)
            self.directory, self.placement = _read_directory(entry, length)
            start = round_up(HEADER.size + length, PAGE)
            entry.require_size(start + self.placement.files[0][1], exactly=True)
            self._files = {0: (entry, start)}
            self.payloads = {name or path.name: size for name, size in self.placement.files}
            self.missing: dict[int, Path] = {}
            for index, (name, size) in enumerate(self.placement.files):
                if name is None:
                    continue
                if not os.path.exists(path.parent / name):
                    self.missing[index] = path.parent / name
                    continue
                part = stack.enter_context(closing(InputFile(path.parent / name)))
                part.require_size(HEADER.size)
                if HEADER.unpack(part.read(0, HEADER.size)) != (PART_MAGIC, index, artifact_id):
                    raise NinferError(
                        f"{part.path} is not part {index} of {path.name}; fetch all parts from one source"
                    )
                part.require_size(PAGE + size, exactly=True)
                self._files[index] = part, PAGE
            self._starts = [0, *accumulate(size for _, size in self.placement.files)]
            self._closing = stack.pop_all()

    def require(self, id: str) -> None:
        """Refuse an object that lies in an absent file."""
        if self.missing:
            for index, _, _ in split_range(self._starts, *self.placement.extents[id]):
                if index in self.missing:
                    raise NinferError(f"{self.missing[index]} is missing; put every part of {self.path.name} beside it")

    def read_into(self, id: str, offset: int, out: memoryview) -> None:
        self.require(id)
        done = 0
        for index, position, size in split_range(self._starts, self.placement.extents[id][0] + offset, len(out)):
            file, start = self._files[index]
            file.read_into(start + position, out[done : done + size])
            done += size

    def resource(self, id: str) -> bytes:
        size = self.placement.extents[id][1]
        if size > MAX_RESOURCE_BYTES:
            raise NinferError(f"{self.path}: {quoted(id)} is larger than the limit of {MAX_RESOURCE_BYTES:,} bytes")
        data = bytearray(size)
        self.read_into(id, 0, memoryview(data))
        return bytes(data)

    def close(self) -> None:
        self._closing.close()


def _entry_header(file: InputFile) -> tuple[int, bytes]:
    """Check the header, and return the directory's length and the artifact's id."""
    magic = file.read(0, min(file.size, len(ENTRY_MAGIC)))
    if not ENTRY_MAGIC.startswith(magic[: len(ENTRY_MAGIC) - 1]):
        hints = (hint for start, hint in _FOREIGN.items() if magic.startswith(start))
        hint = next(hints, "make one with `ninfer convert` or `ninfer download`")
        raise NinferError(f"{file.path} is not a .ninfer model: {hint}")
    if len(magic) == len(ENTRY_MAGIC) and magic[-1] != VERSION:
        remedy = "upgrade ninfer" if magic[-1] > VERSION else _FETCH_AGAIN
        raise NinferError(
            f"{file.path} is a version {magic[-1]} file, and only version {VERSION} is supported; {remedy}"
        )
    file.require_size(HEADER.size)
    _, length, artifact_id = HEADER.unpack(file.read(0, HEADER.size))
    return length, artifact_id


def _read_directory(file: InputFile, length: int) -> tuple[Directory, PayloadLayout]:
    try:
        if length > MAX_DIRECTORY_BYTES:
            raise MalformedError(f"its directory claims {length:,} bytes, past the limit of {MAX_DIRECTORY_BYTES:,}")
        file.require_size(HEADER.size + length)
        return parse_directory(file.read(HEADER.size, length))
    except MalformedError as error:
        raise NinferError(f"{file.path} is corrupt: {error}; {_FETCH_AGAIN}") from None
