"""Finds files in the Hugging Face cache, which `hf download`, transformers and llama.cpp fill. It is only read."""

import os
import re
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

from ninfer_cli.artifact.hub.download import COMMIT, SHA256, file_sha256
from ninfer_cli.artifact.hub.quants import SourceFile
from ninfer_cli.base.progress import Progress


def cached_file(repository: str, file: SourceFile) -> Path | None:
    """A file of the right size under this commit, or with the same content under any. Its digest is not checked."""
    folder = _folder(repository)
    blobs = [folder / "blobs" / name for name in (file.sha256, file.etag) if name and re.fullmatch("[0-9a-f]+", name)]
    for path in (folder / "snapshots" / file.commit / file.name, *blobs):
        if os.path.isfile(path) and path.stat().st_size == file.size:
            return path
    return None


def intact_file(repository: str, file: SourceFile, progress: Progress) -> Path | None:
    """As `cached_file`, but with the right digest if that is known."""
    path = cached_file(repository, file)
    return path if path and (file.sha256 is None or file.sha256 == file_sha256(path, progress, file.name)) else None


def snapshot(repository: str, revision: str) -> Path | None:
    """The folder of what the cache holds of a revision. It is named after the commit."""
    folder, commit = _folder(repository), revision
    with suppress(OSError, ValueError):
        commit = (folder / "refs" / revision).read_text(encoding="ascii").strip()
    path = folder / "snapshots" / commit
    return path if COMMIT.fullmatch(commit) and os.path.isdir(path) else None


def snapshot_files(repository: str, revision: str) -> list[SourceFile]:
    """List what the cache holds of a revision. A large file links to a blob that is named after its digest."""
    if (folder := snapshot(repository, revision)) is None:
        return []
    files = []
    for path in filter(os.path.isfile, folder.rglob("*")):
        etag = path.resolve().name if path.is_symlink() else ""
        sha256 = etag if SHA256.fullmatch(etag) else None
        files.append(SourceFile(path.relative_to(folder).as_posix(), folder.name, path.stat().st_size, sha256, etag))
    return files


def _folder(repository: str) -> Path:
    """The Hub ignores the case of an id, but the cache keeps it as it was typed."""
    wanted = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}").absolute()
    if not os.path.isdir(wanted):
        with suppress(OSError):
            return next((path for path in wanted.parent.iterdir() if path.name.lower() == wanted.name.lower()), wanted)
    return wanted
