"""The sizes and weights of Qwen3.5's vision tower."""

from collections.abc import Iterator, Mapping
from math import isqrt, prod
from typing import NamedTuple

from ninfer_cli.artifact.families.config import MAX_COUNT
from ninfer_cli.artifact.families.qwen35 import has_experts
from ninfer_cli.artifact.families.weights import Config, Kind, Source, WeightSpec, projection, under, whole
from ninfer_cli.artifact.ninfer.directory import resource_id
from ninfer_cli.base.image import CHANNELS
from ninfer_cli.base.validate import Fields

VISION = "vision"
IMAGE_PREPROCESSOR, VIDEO_PREPROCESSOR = "preprocessor_config.json", "video_preprocessor_config.json"
MODEL_TYPES = "qwen3_5_vision", "qwen3_5_moe_vision"
ROTATION_QUARTERS = 4
"""RoPE splits a head into pairs, and gives half of them to each of the two axes."""
OFFICIAL_SIZES = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "patch_size": 16,
    "temporal_patch_size": 2,
    "spatial_merge_size": 2,
    "num_position_embeddings": 2304,
}
"""All the sizes in a config, with the values of the published models."""
TOWER_FOLLOWERS = {
    **dict.fromkeys(("attention/key", "attention/value"), "attention/query"),
    **dict.fromkeys(("attention/key_bias", "attention/value_bias"), "attention/query_bias"),
}
TOWER_GGUF_NAMES = {
    "patch_embed.proj": "v.patch_embd",
    "pos_embed": "v.position_embd",
    "norm1": "ln1",
    "attn.qkv": "attn_qkv",
    "attn.proj": "attn_out",
    "norm2": "ln2",
    "mlp.linear_fc1": "ffn_up",
    "mlp.linear_fc2": "ffn_down",
    "merger.norm": "v.post_ln",
    "merger.linear_fc1": "mm.0",
    "merger.linear_fc2": "mm.2",
}
"""llama.cpp's name for each module of a checkpoint. Those of a block are named within it."""


class VisionComponent(NamedTuple):
    config: Config
    resources: Mapping[str, bytes]
    """The preprocessor files, by role."""

    def objects(self) -> dict[str, bytes]:
        """Give the resources by id."""
        return {resource_id(role, VISION): data for role, data in self.resources.items()}


def tower_sizes(settings: Fields) -> dict[str, int]:
    sizes = {key: settings.size(key) for key in OFFICIAL_SIZES}
    sizes |= {key: settings.size(key, MAX_COUNT) for key in ("depth", "num_heads")}
    settings.multiple("hidden_size", ROTATION_QUARTERS * sizes["num_heads"])
    if isqrt(positions := sizes["num_position_embeddings"]) ** 2 != positions:
        settings.refuse("num_position_embeddings", "a square")
    return sizes


def vision_type(text: Config) -> str:
    """Give the `model_type` of a tower for this text model."""
    return MODEL_TYPES[has_experts(text)]


def vision_weights(config: Config, text: Config) -> list[WeightSpec]:
    """List the tower's weights. `config` is its own, and `text` the text model's."""
    return under(f"{VISION}/", "visual.", _tower(config, text["hidden_size"]))


def _tower(config: Config, outputs: int) -> Iterator[WeightSpec]:
    width, side = config["hidden_size"], config["patch_size"]
    patch = Source("patch_embed.proj.weight", (width, CHANNELS, config["temporal_patch_size"], side, side))
    yield WeightSpec("patch_embedding", (width, prod(patch.shape[1:])), Kind.PROJECTION, patch, "patch_input")
    yield whole("patch_embedding_bias", "patch_embed.proj.bias", Kind.BIAS, (width,))
    yield whole("position_embedding", "pos_embed.weight", Kind.POSITIONS, (config["num_position_embeddings"], width))
    for layer in range(config["depth"]):
        yield from under(f"layers/{layer}/", f"blocks.{layer}.", _block(width, config["intermediate_size"]))
    yield from under("merger/", "merger.", _merger(width, width * config["spatial_merge_size"] ** 2, outputs))


def _block(width: int, inner: int) -> Iterator[WeightSpec]:
    yield from _norm("norm1", width)
    for third, role in enumerate(("query", "key", "value")):
        rows = (range(third * width, (third + 1) * width),)
        matrix, bias = Source("attn.qkv.weight", (3 * width, width), rows), Source("attn.qkv.bias", (3 * width,), rows)
        yield WeightSpec(f"attention/{role}", (width, width), Kind.PROJECTION, matrix, "attention_input")
        yield WeightSpec(f"attention/{role}_bias", (width,), Kind.BIAS, bias)
    yield from _linear("attention/output", "attn.proj", width, width, "attention_output")
    yield from _norm("norm2", width)
    yield from _linear("mlp/fc1", "mlp.linear_fc1", inner, width, "mlp_input")
    yield from _linear("mlp/fc2", "mlp.linear_fc2", width, inner, "mlp_activation")


def _merger(width: int, merged: int, outputs: int) -> Iterator[WeightSpec]:
    yield from _norm("norm", width)
    yield from _linear("fc1", "linear_fc1", merged, merged, "input")
    yield from _linear("fc2", "linear_fc2", outputs, merged, "activation")


def _norm(name: str, width: int) -> Iterator[WeightSpec]:
    yield whole(f"{name}_weight", f"{name}.weight", Kind.NORM_FACTOR, (width,))
    yield whole(f"{name}_bias", f"{name}.bias", Kind.BIAS, (width,))


def _linear(name: str, module: str, rows: int, columns: int, input: str) -> Iterator[WeightSpec]:
    yield projection(name, module, rows, columns, input)
    yield whole(f"{name}_bias", f"{module}.bias", Kind.BIAS, (rows,))
