"""Bounded reads of files, and atomic writes."""

import codecs
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from ninfer_cli.base.errors import NinferError


def user_path(path: str | os.PathLike[str]) -> Path:
    """Expand a leading `~`. An unknown "~name" stays as it is, where `Path.expanduser` would raise."""
    return Path(os.path.expanduser(path))


def cache_folder() -> Path:
    """The user's cache folder for ninfer. It may not exist yet."""
    root = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA")
    try:
        return (user_path(root) if root else Path.home() / ".cache") / "ninfer"
    except RuntimeError:
        raise NinferError("this user has no home folder for ninfer's cache; set XDG_CACHE_HOME to a folder") from None


def decode_text(data: bytes, what: str) -> str:
    """Decode UTF-8, or UTF-16 with a byte order mark. Line ends become LF."""
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return data.decode(encoding).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise NinferError(f"{what} is not UTF-8 text (byte {error.start}); save it as UTF-8") from None


def read_bytes(path: Path, limit: int, remedy: str = "check that it is the right file") -> bytes:
    """Read a file of at most `limit` bytes. `remedy` is the advice for a larger one."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise NinferError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > limit:
        raise NinferError(f"{path} is larger than the limit of {limit:,} bytes; {remedy}")
    return data


def read_text(path: Path, limit: int) -> str:
    return decode_text(read_bytes(path, limit), str(path))


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write under a temporary name, which becomes `path` only if the block ends without an error."""
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise NinferError(f"cannot write {path}: {error.strerror or error}") from None


def require_disk_space(folder: Path, size: int, purpose: str) -> None:
    """Refuse early if `size` bytes do not fit on the disk of `folder`, which need not exist yet."""
    folder = folder.absolute()
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if (free := shutil.disk_usage(existing).free) < size:
        raise NinferError(
            f"{purpose} needs {size:,} bytes, but {folder} has {free:,} free; make room or use another disk"
        )
