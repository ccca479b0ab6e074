"""Removes the files that a replaced or half-written artifact leaves in its folder."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ninfer_cli.artifact.ninfer.framing import ENTRY_MAGIC, HEADER, PART_MAGIC

PART_INFIX = ".part-"


@contextmanager
def removing_leftovers(path: Path) -> Iterator[None]:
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
    """A part stays while any entry file in the folder has its id, as a renamed older model does."""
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
