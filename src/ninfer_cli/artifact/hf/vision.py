"""Reads the config and the preprocessor files of a checkpoint's vision tower."""

import json
import logging
from typing import Any

from ninfer_cli.artifact.families import text_weights
from ninfer_cli.artifact.families.config import fp32
from ninfer_cli.artifact.families.qwen35 import is_qwen35_with_attention
from ninfer_cli.artifact.families.vision import (
    IMAGE_PREPROCESSOR,
    OFFICIAL_SIZES,
    VIDEO_PREPROCESSOR,
    VISION,
    VisionComponent,
    tower_sizes,
    vision_type,
    vision_weights,
)
from ninfer_cli.artifact.families.weights import Config
from ninfer_cli.artifact.hf.files import CONFIG, Files, read_document
from ninfer_cli.artifact.hf.tensors import Checkpoint
from ninfer_cli.base.image import CHANNELS
from ninfer_cli.base.validate import Fields, MalformedError, UnsupportedError, as_mapping, quoted

log = logging.getLogger("ninfer")

PROCESSOR = "processor_config.json"
"""transformers 5 keeps the settings of both preprocessors in this file."""
ROPE_THETA = 10_000


def read_vision_component(
    files: Files, checkpoint: Checkpoint, document: Config, text: Config
) -> VisionComponent | None:
    """`document` is the checkpoint's config. A tower that cannot be used is left out with a warning."""
    try:
        config = _config(document, text)
        _require_tensors(checkpoint, config, text)
        return VisionComponent(config, _preprocessors(files))
    except MalformedError as error:
        log.warning("leaving out the vision tower, as %s is broken: %s", CONFIG, error)
    except UnsupportedError as error:
        log.warning("leaving out the vision tower, which has %s", error)
    return None


def _config(document: Config, text: Config) -> dict[str, Any]:
    """Missing sizes default to the official tower's, as in transformers."""
    settings = as_mapping(document.get("vision_config"), "vision_config")
    if not is_qwen35_with_attention(text):
        raise UnsupportedError("no Qwen3.5 model with attention to serve")
    for key, usual in ("hidden_act", "gelu_pytorch_tanh"), ("in_channels", CHANNELS), ("deepstack_visual_indexes", []):
        if settings.get(key) not in (None, usual):
            raise UnsupportedError(f"the unsupported {key} {quoted(settings[key])}")
    nested = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    rope = {"rope_theta": settings.get("rope_theta") or ROPE_THETA} | as_mapping(nested, "the tower's rope_parameters")
    kind = rope.get("rope_type", rope.get("type"))
    if fp32(Fields(rope), "rope_theta", ROPE_THETA) != ROPE_THETA or kind not in (None, "default", "axial"):
        raise UnsupportedError(f"the unsupported rope_parameters {quoted(rope)}")
    return {"model_type": vision_type(text), **tower_sizes(Fields(OFFICIAL_SIZES | settings))}


def _require_tensors(checkpoint: Checkpoint, config: Config, text: Config) -> None:
    sources = [weight.source for weight in vision_weights(config, text)]
    if absent := [source.name for source in sources if not checkpoint.has(source)]:
        raise UnsupportedError(f"no tensor {absent[0]}")
    if VISION in checkpoint.others([*sources, *(weight.source for weight in text_weights(text))]):
        raise UnsupportedError("tensors that its config has no place for")
    for source in sources:
        checkpoint.require(source)


def _preprocessors(files: Files) -> dict[str, bytes]:
    """Look in transformers' order: the processor's file, each one's own file, and for video the images' file."""
    _, processor = read_document(files, PROCESSOR) or ("", {})

    def find(key: str, *names: str) -> str | None:
        if isinstance(processor.get(key), dict):
            return json.dumps(processor[key])
        return next((document[0] for name in names if (document := read_document(files, name))), None)

    image = find("image_processor", IMAGE_PREPROCESSOR)
    if image is None:
        raise UnsupportedError(f"no {IMAGE_PREPROCESSOR}; copy that from the base model to keep it")
    video = find("video_processor", VIDEO_PREPROCESSOR, IMAGE_PREPROCESSOR) or image
    return {IMAGE_PREPROCESSOR: image.encode(errors="replace"), VIDEO_PREPROCESSOR: video.encode(errors="replace")}
