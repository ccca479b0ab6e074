"""Binds Qwen3.5's vision tower, from an `mmproj` file or from the tensors that Ollama bundles with a model."""

import json
from collections.abc import Mapping
from functools import partial
from math import prod
from typing import Any

import numpy as np

from ninfer_cli.artifact.families.qwen35 import is_qwen35_with_attention
from ninfer_cli.artifact.families.vision import (
    IMAGE_PREPROCESSOR,
    OFFICIAL_SIZES,
    TOWER_GGUF_NAMES,
    VIDEO_PREPROCESSOR,
    VISION,
    VisionComponent,
    tower_sizes,
    vision_type,
    vision_weights,
)
from ninfer_cli.artifact.families.weights import Config, Kind, WeightSpec
from ninfer_cli.artifact.gguf.binding import Bound, required
from ninfer_cli.artifact.gguf.tensors import GgufTensor
from ninfer_cli.artifact.gguf.views import Computed
from ninfer_cli.artifact.ninfer.directory import Component, Use, resource_id
from ninfer_cli.artifact.quant.formats import FP32, Floats
from ninfer_cli.base.image import CHANNELS
from ninfer_cli.base.validate import Fields, MalformedError, UnsupportedError, quoted

PREFIXES = "v.", "mm."
"""The names of a tower's tensors start with one of these."""
PROJECTOR = "qwen3vl_merger"
_WHOLE_PATCH, _FRAME_PATCHES = "v.patch_embed.weight", ("v.patch_embd.weight", "v.patch_embd.weight.1")
"""Ollama's models keep the patch embedding whole. An `mmproj` has a tensor for each frame."""


class TowerBinder(Bound):
    """Works out the tower of the text model `text`. Raises `MalformedError` or `UnsupportedError`."""

    def __init__(self, metadata: Mapping[str, Any], tensors: Mapping[str, GgufTensor], text: Config) -> None:
        if not is_qwen35_with_attention(text):
            raise UnsupportedError("a vision tower for a model that is not Qwen3.5")
        architecture = metadata.get("general.architecture")
        projector = metadata.get("clip.projector_type", metadata.get("clip.vision.projector_type"))
        if architecture == "clip" and projector != PROJECTOR:
            raise UnsupportedError(f"the projector {quoted(projector)}")
        prefix = f"{architecture}.vision."
        own = Fields({key.removeprefix(prefix): metadata[key] for key in metadata if key.startswith(prefix)}, prefix)
        own.require_neutral({"num_channels": (CHANNELS,), "rope.freq_base": (10_000,)})
        tower = VisionComponent({"model_type": vision_type(text), **_sizes(own, tensors)}, _preprocessors(own))
        component = Component(tower.config, {role: resource_id(role, VISION) for role in tower.resources}, "text")
        super().__init__(component, {name: tensor for name, tensor in tensors.items() if name.startswith(PREFIXES)})
        self.resources = tower.objects()
        for weight in vision_weights(tower.config, text):
            self._bind(weight)
        if self.unused:
            raise UnsupportedError(f"the tensor {quoted(next(iter(self.unused.values())).name)}")

    def _bind(self, weight: WeightSpec) -> None:
        if weight.name == f"{VISION}/patch_embedding":
            patches = Computed(partial(_patch_embedding, self._patches(weight.source.shape)))
            self.bindings[weight.name] = self._store(weight.name, weight.shape, FP32, patches)
        else:
            tensor = self._find(weight)
            if weight.kind is Kind.PROJECTION:
                self.bindings[weight.name] = self._store(weight.name, weight.shape, tensor.format, tensor)
            else:
                values = Computed(partial(_values, tensor, weight))
                self.bindings[weight.name] = self._store(weight.name, weight.shape, FP32, values)
        if weight.input:
            self.uses.append(Use(weight.name, weight.input, "A16Only"))

    def _find(self, weight: WeightSpec) -> GgufTensor:
        """Find a weight's tensor. A query, key or value matrix may be some rows of one, and its bias a part of one."""
        module, _, suffix = weight.source.name.removeprefix("visual.").rpartition(".")
        block = ""
        if module.startswith("blocks."):
            _, layer, module = module.split(".", 2)
            block = f"v.blk.{layer}."
        name = f"{block}{TOWER_GGUF_NAMES[module]}.{suffix}"
        if weight.source.rows is None:
            return self._take(name, weight.shape)
        if name not in self._tensors:
            return self._take(f"{block}attn_{weight.name.rpartition('/')[2][0]}.{suffix}", weight.shape)
        tensor, [rows] = self._take(name, weight.source.shape), weight.source.rows
        return tensor.rows(rows.start, len(rows)) if weight.kind is Kind.PROJECTION else tensor

    def _patches(self, shape: tuple[int, ...]) -> list[GgufTensor]:
        width, channels, frames, *sides = shape
        if _WHOLE_PATCH in self._tensors:
            return [self._take(_WHOLE_PATCH, (width * channels, frames, *sides))]
        if frames != len(_FRAME_PATCHES):
            raise MalformedError(f"it lacks the tensor {_WHOLE_PATCH}")
        return [self._take(name, (width, channels, *sides)) for name in _FRAME_PATCHES]


def tower_outputs(tensors: Mapping[str, GgufTensor]) -> int | None:
    """Give the width of the text model that a tower was made for, if its tensors say."""
    return prod(bias.shape) if (bias := tensors.get("mm.2.bias")) else None


def _sizes(own: Fields, tensors: Mapping[str, GgufTensor]) -> dict[str, int]:
    """Ollama's metadata leaves out the two sizes that are read from tensors."""
    sizes = {
        "depth": own.size("block_count"),
        "hidden_size": own.size("embedding_length"),
        "num_heads": own.size("attention.head_count"),
        "intermediate_size": required(tensors, "v.blk.0.ffn_up.weight").shape[0],
        "num_position_embeddings": required(tensors, "v.position_embd.weight").shape[0],
    }
    named = "patch_size", "temporal_patch_size", "spatial_merge_size"
    return tower_sizes(Fields(sizes | {key: own.size(key, default=OFFICIAL_SIZES[key]) for key in named}))


def _preprocessors(own: Fields) -> dict[str, bytes]:
    """What a file does not state is left to the defaults, which are Qwen3.5's."""
    colours = {key: own.get(key) for key in ("image_mean", "image_std")}
    areas = {
        "min_pixels": own.get("image_min_pixels", own.get("shortest_edge")),
        "max_pixels": own.get("image_max_pixels", own.get("longest_edge")),
    }
    return {
        role: json.dumps({key: value for key, value in settings.items() if value is not None}).encode()
        for role, settings in ((IMAGE_PREPROCESSOR, colours | areas), (VIDEO_PREPROCESSOR, colours))
    }


def _patch_embedding(frames: list[GgufTensor]) -> Floats:
    channels = prod(frames[0].shape[:2])
    return np.hstack([frame.values().reshape(channels, -1) for frame in frames]).astype("<f4")


def _values(tensor: GgufTensor, weight: WeightSpec) -> Floats:
    values = tensor.values().astype("<f4")
    if weight.source.rows and values.size > prod(weight.shape):
        return values[weight.source.rows[0].start : weight.source.rows[0].stop]
    return values
