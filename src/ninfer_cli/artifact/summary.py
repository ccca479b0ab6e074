"""What an artifact holds, from its directory alone."""

from collections.abc import Iterable
from math import prod
from typing import Any

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.families.drafters import DRAFTERS
from ninfer_cli.artifact.gguf.store import GgufStore
from ninfer_cli.artifact.ninfer.directory import Binding, Directory
from ninfer_cli.artifact.ninfer.framing import VERSION, FileStore
from ninfer_cli.artifact.parameter import Store
from ninfer_cli.artifact.quant.formats import find_format

SCHEMA_VERSION = 1
"""The version goes up when a key changes its meaning or is removed."""


def summarise(artifact: Artifact) -> dict[str, Any]:
    """Describe an artifact as JSON, even if it has unsupported formats or missing files."""
    directory, store = artifact.directory, artifact.store
    proposal = directory.components["text"].proposal
    return {
        "schema_version": SCHEMA_VERSION,
        "name": artifact.name,
        "path": str(artifact.path),
        "container": "gguf" if isinstance(store, GgufStore) else "ninfer",
        "version": store.version if isinstance(store, GgufStore) else VERSION,
        "files": _files(store),
        "components": {id: _component(directory, id) for id in directory.components},
        "drafters": [kind for kind in DRAFTERS if kind in directory.components],
        "left_out": dict(artifact.left_out),
        "proposal_head": None if proposal is None else bound_totals(directory, "proposal/"),
        "formats": _formats(directory),
        "auxiliaries": sorted({role for use in directory.uses for role in use.auxiliaries}),
        "metadata": directory.metadata,
        "provenance": directory.provenance,
    }


def _files(store: Store) -> list[dict[str, Any]]:
    sizes = store.payloads if isinstance(store, FileStore | GgufStore) else {}
    missing = [path.name for path in store.missing.values()] if isinstance(store, FileStore) else []
    return [{"name": name, "payload_bytes": size, "present": name not in missing} for name, size in sizes.items()]


def tensor_ids(binding: Binding) -> Iterable[str]:
    return [binding] if isinstance(binding, str) else (run.id for run in binding)


def _totals(directory: Directory, ids: Iterable[str]) -> dict[str, int]:
    tensors = [directory.tensors[id] for id in ids]
    return {
        "tensors": len(tensors),
        "values": sum(prod(tensor.shape) for tensor in tensors),
        "bytes": sum(tensor.bytes for tensor in tensors),
    }


def bound_totals(directory: Directory, prefix: str) -> dict[str, int]:
    """Count the tensors, values and bytes of the bindings whose names start with `prefix`."""
    bindings = (binding for name, binding in directory.bindings.items() if name.startswith(prefix))
    return _totals(directory, {tensor for binding in bindings for tensor in tensor_ids(binding)})


def _component(directory: Directory, id: str) -> dict[str, Any]:
    component = directory.components[id]
    return {
        "config": component.config,
        "resources": list(component.resources),
        "proposal": component.proposal,
        **bound_totals(directory, f"{id}/"),
    }


def _formats(directory: Directory) -> list[dict[str, Any]]:
    groups: dict[tuple[str, str], list[str]] = {}
    for id, tensor in directory.tensors.items():
        groups.setdefault((tensor.format, tensor.layout), []).append(id)
    formats: list[dict[str, Any]] = [
        {"format": name, "layout": layout, "readable": find_format(name, layout) is not None, **_totals(directory, ids)}
        for (name, layout), ids in groups.items()
    ]
    return sorted(formats, key=lambda entry: -entry["bytes"])
