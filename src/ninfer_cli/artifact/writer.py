"""Writes `.ninfer` files. All sizes are known beforehand, so each tensor goes straight to its offset."""

import json
import os
import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.ninfer.directory import Directory, PayloadLayout
from ninfer_cli.artifact.ninfer.directory_json import directory_json
from ninfer_cli.artifact.ninfer.framing import ENTRY_MAGIC, HEADER, PAGE, PART_MAGIC, split_range
from ninfer_cli.artifact.quant.formats import ALIGNMENT, round_up
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.files import replacing, require_disk_space
from ninfer_cli.base.progress import Progress, silent

COPY_BLOCK = 8 << 20
PART_INFIX = ".part-"


class ArtifactWriter:
    """Puts objects' bytes into an artifact's files, in any order."""

    def __init__(self, placement: PayloadLayout, files: list[tuple[BinaryIO, int]]) -> None:
        self._extents = placement.extents
        self._files = files
        self._starts = [0, *accumulate(size for _, size in placement.files)]

    def write(self, id: str, offset: int, data: memoryview) -> None:
        """Write an object's bytes from `offset` on."""
        start, size = self._extents[id]
        if offset + len(data) > size:
            raise ValueError(f"{len(data)} bytes at {offset} do not fit in {id}")
        done = 0
        for index, position, count in split_range(self._starts, start + offset, len(data)):
            file, payload_start = self._files[index]
            file.seek(payload_start + position)
            file.write(data[done : done + count])
            done += count


@contextmanager
def writing(
    path: Path, directory: Directory, resources: Mapping[str, bytes], file_limit: int | None = None
) -> Iterator[ArtifactWriter]:
    """Make an artifact with these resources (by id), whose tensors the block writes. It appears whole or not at all.

    With `file_limit`, what does not fit in that many bytes goes to continuation files. They never take the
    name of an existing file, so an older model at `path` stays whole until the one rename of the entry file.
    """
    if os.path.isdir(path):
        raise NinferError(f"cannot write {path}: it is a folder; name a .ninfer file")
    extents = _extents(directory, resources)
    artifact_id = uuid.uuid4().bytes
    text, placement = _frame(path.name, "", directory, extents, file_limit)
    if any(name and os.path.lexists(path.with_name(name)) for name, _ in placement.files):
        text, placement = _frame(path.name, f"-{artifact_id.hex()[:8]}", directory, extents, file_limit)
    heads = [HEADER.pack(ENTRY_MAGIC, len(text), artifact_id) + text]
    heads += [
        HEADER.pack(PART_MAGIC, index, artifact_id).ljust(PAGE, b"\0") for index in range(1, len(placement.files))
    ]
    with _removing_leftovers(path), ExitStack() as stack:
        require_disk_space(path.parent, sum(map(len, heads)) + sum(size for _, size in placement.files), path.name)
        files = []
        # The stack unwinds in reverse, so the entry file gets its name only when all its continuations have theirs.
        for head, (name, size) in zip(heads, placement.files, strict=True):
            file = stack.enter_context(replacing(path.with_name(name) if name else path))
            file.write(head)
            file.truncate(len(head) + size)
            files.append((file, len(head)))
        writer = ArtifactWriter(placement, files)
        for id, data in resources.items():
            writer.write(id, 0, memoryview(data))
        yield writer
        # A full disk may show only now, and must stop the first rename.
        for file, _ in files:
            file.flush()
            os.fsync(file.fileno())


def write_artifact(
    artifact: Artifact, path: str | os.PathLike[str], progress: Progress = silent, file_limit: int | None = None
) -> None:
    """Save a copy of an open artifact, be it a file or synthetic."""
    directory, store = artifact.directory, artifact.store
    resources = {id: store.resource(id) for id in directory.encodings}
    done, total = 0, sum(tensor.bytes for tensor in directory.tensors.values())
    buffer = memoryview(bytearray(min(COPY_BLOCK, total)))
    with writing(Path(path), directory, resources, file_limit) as writer:
        progress("Writing", done, total, "B")
        for id, tensor in directory.tensors.items():
            for offset in range(0, tensor.bytes, COPY_BLOCK):
                block = buffer[: min(COPY_BLOCK, tensor.bytes - offset)]
                store.read_into(id, offset, block)
                writer.write(id, offset, block)
                done += len(block)
                progress("Writing", done, total, "B")


def _extents(directory: Directory, resources: Mapping[str, bytes]) -> dict[str, tuple[int, int]]:
    extents = {}
    end = 0
    for id in directory.encodings:
        extents[id] = end, len(resources[id])
        end = sum(extents[id])
    for id, tensor in directory.tensors.items():
        extents[id] = round_up(end, ALIGNMENT), tensor.bytes
        end = sum(extents[id])
    return extents


def _frame(
    name: str, tag: str, directory: Directory, extents: Mapping[str, tuple[int, int]], file_limit: int | None
) -> tuple[bytes, PayloadLayout]:
    """Serialise the directory, padded up to the payload. It loops, as the file sizes in it depend on its length."""
    payload = max(map(sum, extents.values()))
    start = PAGE
    while True:
        placement = PayloadLayout(extents, _files(name, tag, payload, start, file_limit))
        text = json.dumps(directory_json(directory, placement), separators=(",", ":"), allow_nan=False).encode()
        if HEADER.size + len(text) <= start:
            return text.ljust(start - HEADER.size), placement
        start = round_up(HEADER.size + len(text), PAGE)


def _files(name: str, tag: str, payload: int, start: int, file_limit: int | None) -> tuple[tuple[str | None, int], ...]:
    if file_limit is None or start + payload <= file_limit:
        return ((None, payload),)
    first, later = (file_limit - start) // PAGE * PAGE, (file_limit - PAGE) // PAGE * PAGE
    if first <= 0:
        raise NinferError(f"files of {file_limit:,} bytes cannot hold the directory of {name}; allow larger ones")
    offsets = enumerate(range(first, payload, later), start=1)
    parts = ((f"{name}{PART_INFIX}{index:04}{tag}", min(later, payload - offset)) for index, offset in offsets)
    return (None, first), *parts


@contextmanager
def _removing_leftovers(path: Path) -> Iterator[None]:
    """Wrap a write of `path`. Temporary files of killed writes go before it, and unused continuations after it."""
    temporary = re.compile(rf"\.{re.escape(path.name)}({re.escape(PART_INFIX)}[\w-]+)?\.[0-9a-f]{{8}}\.tmp")
    with suppress(OSError):
        for file in sorted(path.parent.iterdir()):
            if temporary.fullmatch(file.name):
                file.unlink()
    replaced = _artifact_id(path, ENTRY_MAGIC)
    try:
        yield
    finally:
        with suppress(OSError):
            _remove_unused_parts(path, replaced)


def _remove_unused_parts(path: Path, replaced: bytes | None) -> None:
    """Delete orphaned parts. A part stays while any entry file in the folder has its id, as a renamed model does."""
    files = list(path.parent.iterdir())
    parts = {file: id for file in files if PART_INFIX in file.name and (id := _artifact_id(file, PART_MAGIC))}
    own = [file for file, id in parts.items() if id == replaced or file.name.startswith(path.name + PART_INFIX)]
    used = {_artifact_id(file, ENTRY_MAGIC) for file in files} if own else set()
    for file in own:
        if parts[file] not in used:
            file.unlink()


def _artifact_id(path: Path, magic: bytes) -> bytes | None:
    """Return the id in a file's header, or None if the file does not start with `magic`."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                found, _, id = HEADER.unpack(file.read(HEADER.size).ljust(HEADER.size))
            return id if found == magic else None
    return None
