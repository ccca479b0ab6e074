"""Models that ninfer fetched or converted from a repository or a folder. Each has a folder with a record in it."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.hub.folder import exclusive, model_folder, staged_files, staging_folder, unfinished_files
from ninfer_cli.artifact.hub.names import ModelName
from ninfer_cli.artifact.hub.quants import RECIPE_BITS, SIDECARS, Quant, SourceFile
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.files import read_bytes, replacing
from ninfer_cli.base.json import parse_json
from ninfer_cli.base.progress import Progress
from ninfer_cli.base.validate import MalformedError, as_file_name, as_id, as_list, as_mapping, as_size

RECORD = "record.json"
SCHEMA_VERSION = 1
MAX_RECORD_BYTES = 4 << 20
MAX_TITLE = 80

log = logging.getLogger("ninfer")


@dataclass(frozen=True)
class KeptModel:
    """A quant and its place in the model folder, whether or not its files are there yet.

    The folder is named after the content, so an update never mixes its parts with those of the version before.
    """

    name: ModelName
    quant: Quant
    folder: Path

    @classmethod
    def of(cls, source: ModelName, quant: Quant) -> Self:
        """Place a quant where it is already, or else in a new folder."""
        name = replace(source, tag=quant.tags[0])
        for kept in kept_models(source):
            if _content(kept.quant) == _content(quant):
                return cls(name, quant, kept.folder)
        digest = hashlib.sha256(repr((source.source, source.revision, _content(quant))).encode()).hexdigest()
        return cls(
            name, quant, model_folder() / "kept" / f"{_title(source.source)}-{_title(quant.tags[0])}-{digest[:12]}"
        )

    @property
    def path(self) -> Path:
        """The file that opens the model."""
        return self.folder / f"{_title(self.name.source)}.ninfer" if self.quant.recipe else next(iter(self.places(())))

    @property
    def repository(self) -> str | None:
        return None if self.name.revision is None else self.name.source

    def places(self, sidecars: Sequence[str] = SIDECARS) -> dict[Path, SourceFile]:
        """Say where each file goes that is kept as it is. A checkpoint has none."""
        parts = {} if self.quant.recipe else {self.folder / file.base_name: file for file in self.quant.files}
        beside = {kind: file for kind, file in self.quant.sidecars.items() if kind in sidecars}
        return parts | {self._sidecar_path(kind): file for kind, file in beside.items()}

    def is_here(self, sidecars: Sequence[str] = ()) -> bool:
        return all(map(os.path.isfile, (self.path, *self.places(sidecars))))

    def download_bytes(self, sidecars: Sequence[str]) -> int:
        """Count what neither the model folder nor the Hugging Face cache holds."""
        from ninfer_cli.artifact.hub.hf_cache import cached_file

        if self.repository is None:
            return 0
        absent = [file for path, file in self.places(sidecars).items() if not os.path.isfile(path)]
        files = self.quant.files if self.quant.recipe and not self.is_here() else absent
        return sum(file.size for file in files if not cached_file(self.repository, file))

    def fetch(self, sidecars: Sequence[str], progress: Progress, *, force: bool = False) -> Path:
        """Bring what is missing, or with `force` everything. What it supersedes is removed only afterwards.

        An update's sidecars come before its parts, so that no start takes it for whole without them.
        """
        from ninfer_cli.artifact.hub.sources import bring

        with exclusive(self.folder):
            outdated = self._outdated_sidecars()
            self._record(outdated)
            try:
                if self.quant.recipe and (force or not self.is_here()):
                    self._convert(self.quant.recipe, progress)
                places = self.places([kind for kind in sidecars if kind not in outdated]).items()
                for path, file in reversed(places) if self._superseded() else places:
                    if force or not os.path.isfile(path):
                        bring(self.name.source, file, path, progress)
                for kind in filter(outdated.__contains__, sidecars):
                    if kind in self.quant.sidecars:
                        bring(self.name.source, self.quant.sidecars[kind], self._sidecar_path(kind), progress)
                    if (earlier := outdated.pop(kind)._sidecar_path(kind)) not in self.places():
                        earlier.unlink(missing_ok=True)
                    self._record(outdated)
            except NinferError:
                if all(path.suffix in (".json", ".jinja") for path in self.own_files()):  # No weights have come.
                    self._forget()
                raise
        for other in self._superseded():
            other.remove()
            log.info("removed the earlier version of %s", self.name)
        return self.path

    def is_intact(self, progress: Progress) -> bool:
        """Check the digests of the files that are here. A converted model has none, so it is only opened."""
        from ninfer_cli.artifact.hub.download import file_sha256

        if self.quant.recipe and self.is_here():
            try:
                Artifact.open(self.path).close()
            except NinferError:
                return False
        return all(
            path.stat().st_size == file.size and (file.sha256 is None or file.sha256 == file_sha256(path, progress))
            for path, file in self.places().items()
            if os.path.isfile(path)
        )

    def own_files(self) -> list[Path]:
        """List what ninfer put on the disk for this model, unfinished downloads and links included."""
        whole = dict.fromkeys((self.path, *self.places()))
        files = [*filter(os.path.lexists, whole), *unfinished_files(self.folder)]
        if self.quant.recipe and self.repository and not self.is_here():
            files += staged_files(self.repository, self.quant.files[0].commit)
        return files

    def remove(self) -> None:
        """Delete its own files. What a link leads to stays, and so does anything else in its folder."""
        with exclusive(self.folder):
            for path in self.own_files():
                path.unlink()
            self._forget()

    def _superseded(self) -> list["KeptModel"]:
        others = [other for other in kept_models(self.name) if other.folder != self.folder]
        return [other for other in others if self.quant.supersedes(other.quant)]

    def _forget(self) -> None:
        (self.folder / RECORD).unlink(missing_ok=True)
        with suppress(OSError):
            self.folder.rmdir()

    def _sidecar_path(self, kind: str) -> Path:
        return self.folder / self.quant.sidecar_name(kind)

    def _outdated_sidecars(self) -> dict[str, "KeptModel"]:
        """Find the sidecars here that the repository has replaced or dropped, each with the model that it came with."""
        if (before := _read(self.folder)) is None:
            return {}
        now = {path: (file.size, file.etag) for path, file in self.places().items()}
        return {
            kind: before
            for kind, file in before.quant.sidecars.items()
            if os.path.lexists(path := before._sidecar_path(kind)) and now.get(path) != (file.size, file.etag)
        }

    def _record(self, outdated: Mapping[str, "KeptModel"]) -> None:
        """Write the record before any file, so that `rm` knows of an unfinished download. It keeps the `outdated`."""
        sidecars = self.quant.sidecars | {kind: before.quant.sidecars[kind] for kind, before in outdated.items()}
        record = {"schema_version": SCHEMA_VERSION, "source": self.name.source, "revision": self.name.revision}
        with replacing(self.folder / RECORD) as out:
            out.write(json.dumps(record | asdict(replace(self.quant, sidecars=sidecars)), indent=2).encode())

    def _convert(self, recipe: str, progress: Progress) -> None:
        from ninfer_cli.artifact.convert.recipes import RECIPES
        from ninfer_cli.artifact.convert.run import convert
        from ninfer_cli.artifact.hub.sources import checkpoint_files, repository_files

        log.info("converting %s into %s", self.name, self.folder)
        with (
            repository_files(self.repository, self.quant.files[0].commit, staging_folder(), progress)
            if self.repository
            else checkpoint_files(self.name.source, None, staging_folder(), progress)
        ) as files:
            convert(files, self.path, RECIPES[recipe], progress)


def kept_models(source: ModelName | None = None) -> list[KeptModel]:
    """List the models that have a record: all, or those from one source."""
    found = filter(None, map(_read, sorted((model_folder() / "kept").glob("[!.]*"))))
    return [kept for kept in found if source is None or kept.name.has_source_of(source)]


def _content(quant: Quant) -> tuple[object, ...]:
    return quant.recipe, *((file.name, file.size, file.etag or file.commit) for file in quant.files)


def _title(text: str) -> str:
    """Make a short, safe file name of the last part of a path."""
    return re.sub(r"[^\w.-]", "_", text.rpartition("/")[2], flags=re.ASCII)[:MAX_TITLE].lstrip(".") or "model"


def _read(folder: Path) -> KeptModel | None:
    """A folder with no record, a damaged one or that of a later release is left alone."""
    try:
        record = as_mapping(
            parse_json(read_bytes(folder / RECORD, MAX_RECORD_BYTES), RECORD, surrogates="keep"), RECORD
        )
        as_size(record.get("schema_version"), "schema_version", 1, SCHEMA_VERSION)
        sidecars = as_mapping(record.get("sidecars"), "sidecars")
        if (recipe := record.get("recipe")) not in (None, *RECIPE_BITS) or not sidecars.keys() <= set(SIDECARS):
            raise MalformedError("it has an unknown recipe or sidecar")
        quant = Quant(
            tuple(as_id(tag, "a tag") for tag in as_list(record.get("tags"), "tags")),
            tuple(_files(as_list(record.get("files"), "files"))),
            dict(zip(sidecars, _files(sidecars.values()), strict=True)),
            recipe,
        )
        revision = None if record.get("revision") is None else as_id(record["revision"], "revision")
        return KeptModel(ModelName(as_id(record.get("source"), "source"), revision, quant.tags[0]), quant, folder)
    except NinferError as error:
        log.debug("ignoring %s: %s", folder, error)
        return None


def _files(records: Iterable[Any]) -> Iterator[SourceFile]:
    for record in records:
        match record:
            case {
                "name": str(name),
                "commit": str(commit),
                "size": int(size),
                "etag": str(etag),
                "sha256": str() | None,
            }:
                file = SourceFile(name, commit, size, record["sha256"], etag)
            case _:
                raise MalformedError("a file lacks its name, commit, size or digests")
        as_file_name(file.base_name, "a file's name")
        if not re.fullmatch("[0-9a-f]*", commit):
            raise MalformedError("a file has a bad commit")
        yield file
