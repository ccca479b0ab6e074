"""The catalogue of named models, and the folder that they are kept in."""

import hashlib
import logging
import os
import tomllib
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.convert.recipes import RECIPES
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.files import cache_folder, user_path
from ninfer_cli.base.progress import Progress, silent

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


@dataclass(frozen=True)
class Converted:
    """A checkpoint in a Hub repository, small enough to be fetched and converted on first use."""

    repository: str
    revision: str
    file: str
    recipe: str
    content_sha256: str
    """The digest of the converted file's resources and tensors. Its header has a random id, so it is left out."""


class NotDownloadedError(NinferError):
    """A listed model is too large to be fetched unasked."""

    def __init__(self, name: str, entry: Published) -> None:
        size = f"{entry.bytes / 1e9:.1f} GB"
        super().__init__(f"{name} is not in {model_folder()}; fetch its {size} with `ninfer download {name}`")
        self.entry = entry

    def __reduce__(self) -> tuple[type[NinferError], tuple[str]]:
        """Another process gets only the message."""
        return NinferError, (str(self),)


def catalogue() -> dict[str, Published | Converted]:
    """The entries of `models.toml`, by name."""
    here = Path(__file__).resolve()
    in_wheel = here.with_name("models.toml")
    path = in_wheel if in_wheel.exists() else here.parents[4] / "models.toml"
    tables = tomllib.loads(path.read_text(encoding="utf-8"))
    return {name: Converted(**table) if "recipe" in table else Published(**table) for name, table in tables.items()}


def model_folder() -> Path:
    """Where named models are kept. It may not exist yet."""
    folder = os.environ.get("NINFER_MODEL_DIR")
    return user_path(folder) if folder else cache_folder() / "models"


def resolve(model: str | os.PathLike[str], progress: Progress = silent) -> Path:
    """The artifact that a path, a catalogue name or the name of its file stands for.

    A small model that is not here yet is fetched.
    """
    name = os.fspath(model)
    given = user_path(name)
    if os.path.isfile(given):
        return given
    entries = catalogue()
    name = next((known for known, entry in entries.items() if entry.file == name), name)
    if name not in entries:
        if os.path.isdir(given):
            raise NinferError(f"{given} is a folder; name a .ninfer or .gguf file, or make one with `ninfer convert`")
        raise NinferError(
            f"there is no model {name!r}: give the path of a .ninfer or .gguf file, or one of {', '.join(entries)}"
        )
    entry = entries[name]
    path = model_folder() / entry.file
    if os.path.isfile(path):
        return path
    if isinstance(entry, Published):
        raise NotDownloadedError(name, entry)
    return fetch(name, progress)


def fetch(name: str, progress: Progress = silent, *, force: bool = False) -> Path:
    """Put a named model in the model folder. A file that is there already is checked, or with `force` replaced."""
    from ninfer_cli.artifact.hub.download import exclusive  # Late: HTTP clients are slow to import.

    entries = catalogue()
    if name not in entries:
        raise NinferError(
            f"there is no model named {name!r}; choose one of {', '.join(entries)}, or use `ninfer convert`"
        )
    entry = entries[name]
    path = model_folder() / entry.file
    with exclusive(path):
        if force or not os.path.isfile(path):
            _make(entry, name, path, progress)
        elif not _is_intact(entry, path, progress):
            raise NinferError(f"{path} is damaged or another model; replace it with `ninfer download {name} --force`")
    return path


def staging_folder() -> Path:
    """Where a repository's files wait to be converted."""
    return model_folder() / "checkpoints"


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


def _make(entry: Published | Converted, name: str, path: Path, progress: Progress) -> None:
    from ninfer_cli.artifact.convert.run import convert
    from ninfer_cli.artifact.hub.download import RemoteFile, Repository
    from ninfer_cli.artifact.hub.sources import repository_files

    log.info("fetching %s from %s into %s", name, entry.repository, path.parent)
    if isinstance(entry, Converted):
        with repository_files(entry.repository, entry.revision, staging_folder(), progress) as files:
            convert(files, path, RECIPES[entry.recipe], progress, name=name)
    else:
        with closing(Repository(entry.repository)) as repository:
            repository.download(RemoteFile(entry.file, entry.revision, entry.bytes, entry.sha256), path, progress)


def _is_intact(entry: Published | Converted, path: Path, progress: Progress) -> bool:
    from ninfer_cli.artifact.hub.download import file_sha256

    if isinstance(entry, Published):
        return path.stat().st_size == entry.bytes and file_sha256(path, progress) == entry.sha256
    try:
        with Artifact.open(path) as artifact:
            return content_sha256(artifact) == entry.content_sha256
    except NinferError:
        return False
