"""Turns GGUF metadata into the config of an artifact's text component."""

from collections.abc import Collection, Mapping
from typing import Any

from ninfer_cli.artifact.families import SCHEMAS, schema_of
from ninfer_cli.artifact.families.config import MAX_COUNT, MAX_POSITIONS, fp32
from ninfer_cli.artifact.gguf.text import Vocabulary
from ninfer_cli.artifact.hf.config import artifact_config
from ninfer_cli.artifact.pooling import POOLING, Mode, Pooling
from ninfer_cli.base.validate import Fields, MalformedError, UnsupportedError, as_size, quoted

_POOLING_TYPES: dict[int, Mode] = {1: "mean", 2: "first", 3: "last"}
_RANK = 4


def own_settings(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Take the keys under the architecture's name, without that prefix. Refuses an unknown architecture."""
    name = metadata.get("general.architecture")
    if not isinstance(name, str):
        raise MalformedError("it names no general.architecture")
    if name not in (known := _architectures()):
        raise UnsupportedError(f"the architecture {quoted(name)} (only {', '.join(sorted(known))} run)")
    if rotation := next((key for key in metadata if ".hadamard." in key), None):
        raise UnsupportedError(f"rotated weights ({quoted(rotation)})")
    own = {key.removeprefix(f"{name}."): value for key, value in metadata.items() if key.startswith(f"{name}.")}
    return own | {"architecture": name}


def gguf_config(settings: Mapping[str, Any], vocab_size: int, tensors: Collection[str]) -> dict[str, Any]:
    """`settings` come from `own_settings`. Raises `UnsupportedError` or `MalformedError`."""
    own, named = Fields(settings), {"architectures": [_architectures()[settings["architecture"]]]}
    schema, blocks = schema_of(named), own.size("block_count", MAX_COUNT)
    layers = blocks - own.size("nextn_predict_layers", blocks - 1, least=0, default=0)
    hidden, heads = own.size("embedding_length"), own.size("attention.head_count", MAX_COUNT)
    head_size = own.size("attention.key_length", default=hidden // heads)
    shared = schema.shared(own)
    schema.check_gguf(shared, tensors)
    shared.require_neutral({"attention.value_length": (head_size,)})
    common = {
        "hidden_size": hidden,
        "vocab_size": vocab_size,
        "num_hidden_layers": layers,
        "max_position_embeddings": own.size("context_length", MAX_POSITIONS),
        "tie_word_embeddings": "output.weight" not in tensors,
        "rms_norm_eps": fp32(own, "attention.layer_norm_rms_epsilon"),
        "num_attention_heads": heads,
        "num_key_value_heads": _kv_heads(shared, heads),
        "head_dim": head_size,
        "rope_theta": fp32(own, "rope.freq_base", 10_000),
        "partial_rotary_factor": own.size("rope.dimension_count", head_size, default=head_size) / head_size,
    }
    return artifact_config(named | common | schema.gguf_settings(own, layers) | schema.gguf_implied(own, tensors))


def pooling_config(settings: Mapping[str, Any], vocabulary: Vocabulary) -> dict[str, Any]:
    """Give what an embedding model's config has besides `gguf_config`. llama.cpp and Ollama normalise by default."""
    if (kind := settings.get("pooling_type")) in (None, 0, -1):
        return {}
    if type(kind) is not int or kind not in _POOLING_TYPES:
        what = "a reranker's classifier" if kind == _RANK else "an unknown kind of pooling"
        raise UnsupportedError(f"{what} (pooling_type = {quoted(kind)})")
    return {POOLING: Pooling(_POOLING_TYPES[kind], True, settings["context_length"], *vocabulary.added_ids()).stored()}


def _kv_heads(own: Fields, default: int) -> int:
    """The count may be given for each layer, with 0 for those without attention."""
    key = "attention.head_count_kv"
    if not isinstance(own.get(key), list):
        return own.size(key, MAX_COUNT, default=default)
    if len(counts := set(own[key]) - {0}) > 1:
        raise UnsupportedError(f"layers with different numbers of KV heads ({key})")
    return as_size(max(counts, default=default), key, most=MAX_COUNT)


def _architectures() -> dict[str, str]:
    return {name: architecture for schema in SCHEMAS for name, architecture in schema.gguf_architectures.items()}
