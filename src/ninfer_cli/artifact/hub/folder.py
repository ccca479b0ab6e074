"""The model folder: where it is, its locks, and the files that unfinished work leaves in it."""

import glob
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.files import cache_folder, user_path

log = logging.getLogger("ninfer")


def model_folder() -> Path:
    """Where named models are kept. It may not exist yet."""
    folder = os.environ.get("NINFER_MODEL_DIR")
    return user_path(folder) if folder else cache_folder() / "models"


def staging_folder() -> Path:
    """Where a repository's files wait to be converted."""
    return model_folder() / "checkpoints"


def checkpoint_folder(staging: Path, repository: str, commit: str) -> Path:
    return staging / f"{repository.replace('/', '--')}--{commit}"


def staged_files(repository: str, commit: str) -> list[Path]:
    """List the files of a checkpoint that wait to be converted."""
    return sorted(filter(os.path.isfile, checkpoint_folder(staging_folder(), repository, commit).rglob("*")))


def partial_path(path: Path, version: str) -> Path:
    """Where the download of one version of a file grows. `version` is a commit or a digest."""
    return path.with_name(f"{path.name}.{version[:12]}.partial")


def unfinished_files(folder: Path, name: str | None = None) -> list[Path]:
    """List what interrupted downloads and killed conversions have left in a folder: of one file, or of any."""
    stem, digit = "*" if name is None else glob.escape(name), "[0-9a-f]"
    return sorted([*folder.glob(f"{stem}.{digit * 12}.partial"), *folder.glob(f".{stem}.{digit * 8}.tmp")])


@contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Make other processes that want to fetch `path` wait."""
    from filelock import FileLock, Timeout

    lock = FileLock(path.with_name(f".{path.name}.lock"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            log.info("waiting for another process that is fetching %s", path.name)
            lock.acquire()
    except OSError as error:
        raise NinferError(
            f"cannot write to {path.parent}: {error.strerror}; set NINFER_MODEL_DIR to another folder"
        ) from None
    try:
        yield
    finally:
        lock.release()
