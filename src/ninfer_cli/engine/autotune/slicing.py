"""Cuts a model down to a few layers that launch every operation that the whole would."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.families.weights import HEAD
from ninfer_cli.artifact.ninfer.directory import Binding, Directory
from ninfer_cli.artifact.summary import tensor_ids
from ninfer_cli.model import read_config

LAYER_PREFIX = "text/layers/"
LEADING_LAYERS = 4
"""One period of Qwen3.5's pattern, so that each kind of layer has its usual weight and neighbours."""
MAX_LAYERS = 8
"""The limit bounds the memory for a model whose formats change from layer to layer."""


@dataclass(frozen=True)
class ModelSlice:
    artifact: Artifact
    """This artifact shares the whole model's store, and must not be closed."""
    vocab_size: int
    native_context: int
    layer_bytes: int
    other_bytes: int
    """The bytes of weights that a step of the whole model reads besides these layers."""


def slice_model(artifact: Artifact) -> ModelSlice:
    """Keep the leading layers, and each later one whose window, mixer's formats or MLP's formats are new."""
    decoder, directory = read_config(artifact), artifact.directory
    layers: dict[str, dict[str, Binding]] = defaultdict(dict)
    bindings: dict[str, Binding] = {}
    for name, binding in directory.bindings.items():
        if name.startswith(LAYER_PREFIX):
            number, _, rest = name.removeprefix(LAYER_PREFIX).partition("/")
            layers[number][rest] = binding
        else:
            bindings[name] = binding

    chosen: list[int] = []
    seen: set[frozenset[tuple[str, ...]]] = set()
    for index in range(decoder.layers):
        window = getattr(decoder.mixers[index], "window", None)
        formats = {*_formats(directory, layers[str(index)]), frozenset({("window", str(window))})}
        if index < LEADING_LAYERS or (not formats <= seen and len(chosen) < MAX_LAYERS):
            chosen.append(index)
            seen |= formats
    kept = {
        f"{LAYER_PREFIX}{position}/{name}": binding
        for position, index in enumerate(chosen)
        for name, binding in layers[str(index)].items()
    }

    config = {**artifact.config(), "num_hidden_layers": len(chosen)}
    if isinstance(kinds := config.get("layer_types"), list) and len(kinds) == decoder.layers:
        config["layer_types"] = [kinds[index] for index in chosen]
    if isinstance(dense := config.get("first_k_dense_replace"), int):
        config["first_k_dense_replace"] = sum(index < dense for index in chosen)
    text = replace(directory.components["text"], config=config)
    sliced = replace(directory, components={"text": text}, bindings=bindings | kept)

    read = [binding for name, binding in directory.bindings.items() if name == HEAD or name.startswith(LAYER_PREFIX)]
    layer_bytes = _stored_bytes(directory, kept.values())
    return ModelSlice(
        Artifact(artifact.path, sliced, artifact.store),
        decoder.vocab_size,
        decoder.native_context,
        layer_bytes,
        other_bytes=_stored_bytes(directory, read) - layer_bytes,
    )


def _formats(directory: Directory, layer: Mapping[str, Binding]) -> set[frozenset[tuple[str, ...]]]:
    """For each part of a layer, its parameters' names and formats."""
    parts: dict[str, list[tuple[str, ...]]] = defaultdict(list)
    for name, binding in layer.items():
        parts[name.partition("/")[0]].append((name, *(directory.tensors[id].format for id in tensor_ids(binding))))
    return set(map(frozenset, parts.values()))


def _stored_bytes(directory: Directory, bindings: Iterable[Binding]) -> int:
    return sum(directory.tensors[id].bytes for id in {id for binding in bindings for id in tensor_ids(binding)})
