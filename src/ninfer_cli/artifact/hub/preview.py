"""Opens a listed model that has not been downloaded, as far as it takes to describe it and plan its memory."""

from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path

import numpy as np

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.hub.catalogue import Published, model_folder
from ninfer_cli.artifact.hub.download import RemoteFile, Repository
from ninfer_cli.artifact.ninfer.framing import FileStore, InputFile
from ninfer_cli.artifact.quant.formats import INT32
from ninfer_cli.artifact.quant.transforms import TRANSFORMS
from ninfer_cli.artifact.summary import tensor_ids


class _HubFile(InputFile):
    def __init__(self, path: Path, repository: Repository, remote: RemoteFile) -> None:
        self.path, self.size = path, remote.size
        self._repository = repository
        self._read = cache(lambda offset, size: repository.read(remote, offset, size))

    def read_into(self, offset: int, out: memoryview) -> None:
        np.frombuffer(out, np.uint8)[:] = np.frombuffer(self._read(offset, len(out)), np.uint8)

    def close(self) -> None:
        self._repository.close()


class _PreviewStore(FileStore):
    """Weights read as zeros. Only the tables that declaring a model checks, signs and ids, come from the Hub."""

    def __init__(self, file: _HubFile) -> None:
        super().__init__(file.path, file)
        uses, tensors = self.directory.uses, self.directory.tensors
        transforms = (binding for use in uses for role, binding in use.auxiliaries.items() if role in TRANSFORMS)
        self._fetched = {id for binding in transforms for id in tensor_ids(binding)}
        self._fetched |= {id for id, tensor in tensors.items() if tensor.format == INT32.name}

    def read_into(self, id: str, offset: int, out: memoryview) -> None:
        if id in self._fetched:
            super().read_into(id, offset, out)
        else:
            np.frombuffer(out, np.uint8).fill(0)


def preview(entry: Published) -> Artifact:
    """Read a model's directory from the Hub. The result cannot be run."""
    with ExitStack() as on_failure:
        repository = on_failure.enter_context(closing(Repository(entry.repository)))
        remote = RemoteFile(entry.file, entry.revision, entry.bytes, entry.sha256)
        store = _PreviewStore(_HubFile(model_folder() / entry.file, repository, remote))
        on_failure.pop_all()
    return Artifact(store.path, store.directory, store)
