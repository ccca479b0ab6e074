"""A fingerprint of a model's weights that does not need to read them all."""

import hashlib
import json
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.gguf.store import GgufStore
from ninfer_cli.artifact.ninfer.framing import FileStore
from ninfer_cli.base.errors import NinferError

SAMPLED_TENSORS = 1024
SAMPLE_BYTES = 4096


def identity(artifact: Artifact, used: Collection[str] | None = None) -> str:
    """Hash the directory, a sample from the middle of the tensors, and the files' sizes and modification times.

    The time shows an edit that the samples miss. Names and paths do not count. Given the components that are `used`,
    neither do the sidecars of any others.
    """
    directory, store = artifact.directory, artifact.store
    files = [store.path.parent / name for name in store.payloads] if isinstance(store, FileStore) else []
    if isinstance(store, GgufStore):
        directory, payloads = store.using(directory.components if used is None else used)
        files = list(payloads)
    described = (
        {id: (dict(each.config), each.proposal and dict(each.proposal)) for id, each in directory.components.items()},
        {id: (each.shape, each.format, each.layout, each.bytes) for id, each in directory.tensors.items()},
        dict(directory.bindings),
        [(use.parameter, use.policy, dict(use.auxiliaries)) for use in directory.uses],
        [_stamp(path) for path in files],
    )
    digest = hashlib.sha256(json.dumps(described, sort_keys=True).encode())
    for id in sorted(directory.tensors)[:: 1 + len(directory.tensors) // SAMPLED_TENSORS]:
        size = directory.tensors[id].bytes
        sample = bytearray(min(size, SAMPLE_BYTES))
        with suppress(NinferError):  # It may lie in an absent file that nothing needs.
            store.read_into(id, (size - len(sample)) // 2, memoryview(sample))
        digest.update(sample)
    return digest.hexdigest()


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns
