"""The config and weights of Qwen3.5's vision tower."""

from dataclasses import dataclass
from math import isqrt

import numpy as np

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.families.qwen35 import is_qwen35_with_attention
from ninfer_cli.artifact.families.vision import MODEL_TYPES, ROTATION_QUARTERS, VISION, tower_sizes
from ninfer_cli.artifact.gguf.store import GgufStore
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.image import CHANNELS
from ninfer_cli.model.config import config_fields
from ninfer_cli.model.decoder import Weights
from ninfer_cli.model.families import read_config
from ninfer_cli.ops.vision import LayerNorm, Linear, Mlp, TowerWeights, VisionBlock

THETA = 10_000
EPS = 1e-6


@dataclass(frozen=True)
class VisionConfig:
    depth: int
    width: int
    inner: int
    heads: int
    patch_size: int
    """The side of a patch, in pixels."""
    frames: int
    merge: int
    """The side of a token, in patches."""
    grid_side: int
    """The side of the learnt position embedding's grid, in positions."""


def read_vision_config(artifact: Artifact) -> VisionConfig:
    if reason := artifact.left_out.get(VISION):
        raise NinferError(f"there is no vision tower to use: {reason}")
    if VISION not in artifact.components:
        takes_mmproj = isinstance(artifact.store, GgufStore) and is_qwen35_with_attention(artifact.config())
        remedy = "put its mmproj file beside it, or " if takes_mmproj else ""
        raise NinferError(
            f"{artifact.path} has no vision tower; {remedy}run it with --no-vision, or NINFER_VISION=off for a profile"
        )
    fields = config_fields(artifact, VISION)
    fields.choice("model_type", *MODEL_TYPES)
    depth, width, inner, heads, patch_size, frames, merge, positions = tower_sizes(fields).values()
    return VisionConfig(depth, width, inner, heads, patch_size, frames, merge, isqrt(positions))


def read_tower(artifact: Artifact) -> TowerWeights:
    """Describe the tower's weights. Only the small parameters are read."""
    config, weights = read_vision_config(artifact), Weights(artifact, VISION)
    width, merged = config.width, config.width * config.merge**2

    def linear(owner: Weights, rows: int, columns: int, *names: str) -> Linear:
        biases = [owner.values(f"{name}_bias", rows) for name in names]
        return Linear(tuple(owner.matrix(name, rows, columns) for name in names), np.concatenate(biases))

    def norm(owner: Weights, name: str) -> LayerNorm:
        return LayerNorm(owner.values(f"{name}_weight", width), owner.values(f"{name}_bias", width))

    def block(layer: Weights) -> VisionBlock:
        attention, mlp = layer.under("attention"), layer.under("mlp")
        up, down = linear(mlp, config.inner, width, "fc1"), linear(mlp, width, config.inner, "fc2")
        return VisionBlock(
            norm=norm(layer, "norm1"),
            inputs=linear(attention, width, width, "query", "key", "value"),
            output=linear(attention, width, width, "output"),
            mlp=Mlp(norm(layer, "norm2"), up, down),
        )

    merger, hidden = weights.under("merger"), read_config(artifact).hidden_size
    steps = width // config.heads // ROTATION_QUARTERS
    return TowerWeights(
        width=width,
        heads=config.heads,
        merge=config.merge,
        eps=EPS,
        frequencies=(THETA ** (-np.arange(steps) / steps)).astype(np.float32),
        embedding=linear(weights, width, CHANNELS * config.frames * config.patch_size**2, "patch_embedding"),
        positions=weights.values("position_embedding", config.grid_side**2, width).reshape(config.grid_side, -1, width),
        blocks=tuple(block(weights.under(f"layers/{index}")) for index in range(config.depth)),
        merger=Mlp(norm(merger, "norm"), linear(merger, merged, merged, "fc1"), linear(merger, hidden, merged, "fc2")),
    )
