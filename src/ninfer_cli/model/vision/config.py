"""The validated config of an artifact's vision tower."""

from dataclasses import dataclass
from math import isqrt

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.fields import Fields

VISION = "vision"
MODEL_TYPES = ("qwen3_5_vision", "qwen3_5_moe_vision")
ROTATION_QUARTERS = 4
"""A head is pairs, half of them for each axis."""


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
    places: int
    """The side of the learnt grid of positions."""


def read_vision_config(artifact: Artifact) -> VisionConfig:
    if VISION not in artifact.components:
        raise NinferError(
            f"{artifact.path} has no vision tower; run it with --no-vision, or NINFER_VISION=off for a profile"
        )
    fields = Fields(artifact.config(VISION), f"{VISION}.")
    if fields.values.get("model_type") not in MODEL_TYPES:
        fields.refuse("model_type", " or ".join(MODEL_TYPES))
    heads, places = fields.count("num_heads"), fields.count("num_position_embeddings")
    if isqrt(places) ** 2 != places:
        fields.refuse("num_position_embeddings", "a square")
    return VisionConfig(
        depth=fields.count("depth"),
        width=fields.count("hidden_size", multiple_of=ROTATION_QUARTERS * heads),
        inner=fields.count("intermediate_size"),
        heads=heads,
        patch_size=fields.count("patch_size"),
        frames=fields.count("temporal_patch_size"),
        merge=fields.count("spatial_merge_size"),
        places=isqrt(places),
    )
