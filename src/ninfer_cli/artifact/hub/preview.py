"""Opens a model that has not been downloaded or converted, as far as it takes to describe it and plan its memory."""

from collections.abc import Sequence
from contextlib import closing
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.convert.recipes import RECIPES, plan
from ninfer_cli.artifact.gguf.store import GgufStore
from ninfer_cli.artifact.hf.config import artifact_config
from ninfer_cli.artifact.hf.files import CONFIG
from ninfer_cli.artifact.hub.catalogue import ListedModel, Published
from ninfer_cli.artifact.hub.download import Repository
from ninfer_cli.artifact.hub.hf_cache import cached_file, snapshot_files
from ninfer_cli.artifact.hub.kept import KeptModel
from ninfer_cli.artifact.hub.quants import SourceFile
from ninfer_cli.artifact.ninfer.directory import Directory
from ninfer_cli.artifact.ninfer.framing import FileStore, InputFile
from ninfer_cli.artifact.parameter import Store
from ninfer_cli.artifact.quant.formats import INT32
from ninfer_cli.artifact.quant.transforms import TRANSFORMS
from ninfer_cli.artifact.summary import tensor_ids
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.files import read_bytes
from ninfer_cli.base.json import parse_json
from ninfer_cli.base.validate import MalformedError, UnsupportedError, as_mapping

MAX_CONFIG_BYTES = 16 << 20


class _HubFile(InputFile):
    """A repository's file, read in ranges from the Hub, or from the Hugging Face cache if it is there."""

    def __init__(self, path: Path, id: str, file: SourceFile) -> None:
        self.path, self.size = path, file.size
        self._source: InputFile | Repository
        if cached := cached_file(id, file):
            self._source = InputFile(cached)
            self._read = self._source.read
        else:
            self._source = repository = Repository(id)
            self._read = cache(lambda offset, size: repository.read(file, offset, size))

    def read_into(self, offset: int, out: memoryview) -> None:
        np.frombuffer(out, np.uint8)[:] = np.frombuffer(self._read(offset, len(out)), np.uint8)

    def close(self) -> None:
        self._source.close()


class _Weightless:
    """Weights read as zeros. Only the tables that declaring a model checks, signs and ids, are really read."""

    directory: Directory

    def read_into(self, id: str, offset: int, out: memoryview) -> None:
        if id in self._tables:
            super().read_into(id, offset, out)  # type: ignore[misc]
        else:
            np.frombuffer(out, np.uint8).fill(0)

    @cached_property
    def _tables(self) -> set[str]:
        uses, tensors = self.directory.uses, self.directory.tensors
        transforms = (binding for use in uses for role, binding in use.auxiliaries.items() if role in TRANSFORMS)
        ids = {id for id, tensor in tensors.items() if tensor.format == INT32.name}
        return ids | {id for binding in transforms for id in tensor_ids(binding)}


class _NinferPreview(_Weightless, FileStore):
    def require(self, id: str) -> None:
        """Continuations are not opened, which matters only for a table in one."""


class _GgufPreview(_Weightless, GgufStore):
    pass


class _Zeros(Store):
    def read_into(self, id: str, offset: int, out: memoryview) -> None:
        np.frombuffer(out, np.uint8).fill(0)

    def resource(self, id: str) -> bytes:
        return b""


def preview(model: ListedModel | KeptModel) -> Artifact:
    """Read a model's header, or plan a checkpoint's text model from its config. The result cannot be run."""
    if isinstance(model, ListedModel):
        entry = model.entry
        if isinstance(entry, Published):
            return _ninfer(model.path, entry.repository, entry.source_file)
        config = _config_text(entry.repository, _listed_config(entry.repository, entry.revision))
        return _planned(model.path, model.name, entry.repository, config, entry.recipe)
    source, files = model.name.source, model.quant.files
    if recipe := model.quant.recipe:
        if model.repository:
            config = _config_text(source, next(file for file in files if file.name == CONFIG))
        else:
            config = read_bytes(Path(source, CONFIG), MAX_CONFIG_BYTES)
        return _planned(model.path, Path(source).name, source, config, recipe)
    path = Path("hf.co", source, files[0].name)
    return _gguf(path, source, files) if path.suffix == ".gguf" else _ninfer(path, source, files[0])


def _ninfer(path: Path, id: str, file: SourceFile) -> Artifact:
    store = _NinferPreview(path, _HubFile(path, id, file))
    return Artifact(path, store.directory, store)


def _gguf(path: Path, id: str, files: Sequence[SourceFile]) -> Artifact:
    def open_file(part: Path) -> InputFile:
        if (file := next((file for file in files if file.base_name == part.name), None)) is None:
            raise NinferError(f"{id} lacks {part.name}; choose another quant")
        return _HubFile(part, id, file)

    store = _GgufPreview(path, open_file)
    return Artifact(path, store.directory, store)


def _listed_config(id: str, revision: str) -> SourceFile:
    if held := next((file for file in snapshot_files(id, revision) if file.name == CONFIG), None):
        return held
    with closing(Repository(id)) as repository:
        if (file := repository.describe(CONFIG, revision)) is None:
            raise NinferError(f"{id} has no {CONFIG} at the revision {revision}; check HF_ENDPOINT and proxies")
    return file


def _config_text(id: str, file: SourceFile) -> bytes:
    if file.size > MAX_CONFIG_BYTES:
        raise NinferError(f"{CONFIG} of {id} is larger than the limit of {MAX_CONFIG_BYTES:,} bytes")
    with closing(_HubFile(Path(CONFIG), id, file)) as config:
        return config.read(0, file.size)


def _planned(path: Path, name: str, source: str, text: bytes, recipe: str) -> Artifact:
    try:
        config = artifact_config(as_mapping(parse_json(text, "its content", last_key_wins=True), "its content"))
    except MalformedError as error:
        raise NinferError(f"{CONFIG} of {source} is broken: {error}") from None
    except UnsupportedError as error:
        raise NinferError(f"cannot convert {source}: it uses {error}, which is not supported") from None
    directory, _ = plan(name, config, RECIPES[recipe], (), source=source)
    return Artifact(path, directory, _Zeros())
