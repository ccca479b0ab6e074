"""The validated config of an artifact's vision tower."""

from dataclasses import dataclass
from math import isqrt

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.families.vision import MODEL_TYPES, VISION, tower_sizes
from ninfer_cli.base.errors import NinferError
from ninfer_cli.model.config import config_fields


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
    if VISION not in artifact.components:
        raise NinferError(
            f"{artifact.path} has no vision tower; run it with --no-vision, or NINFER_VISION=off for a profile"
        )
    fields = config_fields(artifact, VISION)
    fields.choice("model_type", *MODEL_TYPES)
    depth, width, inner, heads, patch_size, frames, merge, positions = tower_sizes(fields).values()
    return VisionConfig(depth, width, inner, heads, patch_size, frames, merge, isqrt(positions))
