"""The catalogue: the models that have short names."""

import hashlib
import json
import logging
import os
import tomllib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.convert.recipes import RECIPES
from ninfer_cli.artifact.hub.folder import exclusive, model_folder, staged_files, staging_folder, unfinished_files
from ninfer_cli.artifact.hub.names import MAIN, ModelName
from ninfer_cli.artifact.hub.quants import SourceFile
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.files import replacing
from ninfer_cli.base.progress import Progress

__all__ = ["Converted", "ListedModel", "Published", "catalogue", "content_sha256", "listed_models", "staging_folder"]

RECEIPT_VERSION = 1

log = logging.getLogger("ninfer")


@dataclass(frozen=True)
class Published:
    """A ready artifact in a Hub repository."""

    repository: str
    revision: str
    file: str
    bytes: int
    sha256: str
    profiles: dict[str, dict[str, str | int]] = field(default_factory=dict)
    """Flags for `ninfer serve`, by the profile's name."""

    @property
    def source_file(self) -> SourceFile:
        return SourceFile(self.file, self.revision, self.bytes, self.sha256)


@dataclass(frozen=True)
class Converted:
    """A checkpoint in a Hub repository, which is fetched and converted."""

    repository: str
    revision: str
    file: str
    recipe: str
    content_sha256: str
    """The digest of the converted file's resources and tensors. Its header has a random id, so it is left out."""
    bytes: int = 0
    """The size of the checkpoint's weights."""


def catalogue() -> dict[str, Published | Converted]:
    """The entries of `models.toml`, by name."""
    here = Path(__file__).resolve()
    in_wheel = here.with_name("models.toml")
    path = in_wheel if in_wheel.exists() else here.parents[4] / "models.toml"
    tables = tomllib.loads(path.read_text(encoding="utf-8"))
    return {name: Converted(**table) if "recipe" in table else Published(**table) for name, table in tables.items()}


def content_sha256(artifact: Artifact) -> str:
    """Return the digest of an artifact's resources and tensors. Each is read whole, so this is for small models."""
    digest = hashlib.sha256()
    for id in artifact.directory.encodings:
        digest.update(artifact.store.resource(id))
    for id, tensor in artifact.directory.tensors.items():
        data = memoryview(bytearray(tensor.bytes))
        artifact.store.read_into(id, 0, data)
        digest.update(data)
    return digest.hexdigest()


@dataclass(frozen=True)
class ListedModel:
    """An entry of the catalogue and its place in the model folder, whether or not its file is there yet."""

    name: str
    entry: Published | Converted

    @property
    def path(self) -> Path:
        return model_folder() / self.entry.file

    @property
    def repository(self) -> str:
        return self.entry.repository

    def is_named(self, name: str | ModelName) -> bool:
        """Match its name, its file's name, or the repository of a ready artifact."""
        if isinstance(name, str):
            return name in (self.name, self.entry.file)
        sources = (ModelName(self.repository, revision) for revision in (MAIN, self.entry.revision))
        is_ready = isinstance(self.entry, Published)
        return is_ready and name.tag in (None, self.entry.file) and any(map(name.has_source_of, sources))

    def is_here(self, sidecars: Sequence[str] = ()) -> bool:
        return os.path.isfile(self.path)

    def download_bytes(self, sidecars: Sequence[str]) -> int:
        """Count what the Hugging Face cache does not hold."""
        from ninfer_cli.artifact.hub import hf_cache

        if isinstance(self.entry, Published):
            return 0 if hf_cache.cached_file(self.repository, self.entry.source_file) else self.entry.bytes
        held = hf_cache.snapshot_files(self.repository, self.entry.revision)
        return max(self.entry.bytes - sum(file.size for file in held if file.name.endswith(".safetensors")), 0)

    def fetch(self, sidecars: Sequence[str], progress: Progress, *, force: bool = False) -> Path:
        """Put its file in the model folder, unless it is there. `force` replaces it."""
        with exclusive(self.path):
            if force or not self.is_here():
                self._make(progress)
                self._write_receipt()
        return self.path

    def is_intact(self, progress: Progress) -> bool:
        from ninfer_cli.artifact.hub.download import file_sha256

        if isinstance(self.entry, Published):
            return (
                self.path.stat().st_size == self.entry.bytes and file_sha256(self.path, progress) == self.entry.sha256
            )
        try:
            with Artifact.open(self.path) as artifact:
                return content_sha256(artifact) == self.entry.content_sha256
        except NinferError:
            return False

    def own_files(self) -> list[Path]:
        """List what ninfer put on the disk for it. Users keep files of their own in this folder, under these names."""
        files = unfinished_files(self.path.parent, self.path.name) + [self.path] * self._has_receipt()
        if isinstance(self.entry, Converted) and not self.is_here():
            files += staged_files(self.repository, self.entry.revision)
        return files

    def lacks_only_receipt(self) -> bool:
        """Whether its file has no receipt, as after a move or from an earlier release, but looks like the entry's."""
        if not self.is_here() or self.path.is_symlink() or self._has_receipt():
            return False
        if isinstance(self.entry, Published):
            return self.path.stat().st_size == self.entry.bytes
        with suppress(NinferError), Artifact.open(self.path) as artifact:
            origin = [artifact.directory.provenance.get(key) for key in ("source", "revision", "recipe")]
            return origin == [self.repository, self.entry.revision, self.entry.recipe]
        return False

    def adopt(self, progress: Progress) -> None:
        """Give such a file a receipt if it has the entry's digest, as it can then be fetched again."""
        with exclusive(self.path):
            if self.lacks_only_receipt() and self.is_intact(progress):
                self._write_receipt()

    def remove(self) -> None:
        with exclusive(self.path):
            for path in (*self.own_files(), self._receipt):
                path.unlink(missing_ok=True)

    @property
    def _receipt(self) -> Path:
        """It shows that the file is still the one that ninfer put there."""
        return model_folder() / "receipts" / f"{self.entry.file}.json"

    def _has_receipt(self) -> bool:
        with suppress(OSError):
            return self._receipt.read_bytes() == self._stamp()
        return False

    def _write_receipt(self) -> None:
        with replacing(self._receipt) as receipt:
            receipt.write(self._stamp())

    def _stamp(self) -> bytes:
        status = self.path.lstat()
        stamp = {"schema_version": RECEIPT_VERSION, "bytes": status.st_size, "modified": int(status.st_mtime)}
        return json.dumps(stamp).encode()

    def _make(self, progress: Progress) -> None:
        from ninfer_cli.artifact.convert.run import convert
        from ninfer_cli.artifact.hub.sources import bring, repository_files

        if isinstance(self.entry, Published):
            bring(self.repository, self.entry.source_file, self.path, progress)
            return
        log.info("fetching %s from %s into %s", self.name, self.repository, self.path.parent)
        with repository_files(self.repository, self.entry.revision, staging_folder(), progress) as files:
            convert(files, self.path, RECIPES[self.entry.recipe], progress, name=self.name)


def listed_models() -> list[ListedModel]:
    return [ListedModel(name, entry) for name, entry in catalogue().items()]
