"""The configs and preprocessor files of made-up vision towers."""

import json
from collections.abc import Mapping
from typing import Any

from ninfer_cli.artifact.families.vision import IMAGE_PREPROCESSOR, OFFICIAL_SIZES, VIDEO_PREPROCESSOR

SMALL_SIZES = OFFICIAL_SIZES | {
    "depth": 2,
    "hidden_size": 144,
    "intermediate_size": 176,
    "num_heads": 2,
    "num_position_embeddings": 16,
}


def vision_resources(config: Mapping[str, Any]) -> dict[str, bytes]:
    """Qwen3.5's two preprocessor files, by role, with the patches of this tower."""
    shared = {
        "patch_size": config["patch_size"],
        "temporal_patch_size": config["temporal_patch_size"],
        "merge_size": config["spatial_merge_size"],
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "processor_class": "Qwen3VLProcessor",
    }
    image = {
        "size": {"longest_edge": 16_777_216, "shortest_edge": 65_536},
        "image_processor_type": "Qwen2VLImageProcessorFast",
    }
    video = {
        "size": {"longest_edge": 25_165_824, "shortest_edge": 4096},
        "video_processor_type": "Qwen3VLVideoProcessor",
    }
    return {
        IMAGE_PREPROCESSOR: json.dumps(shared | image).encode(),
        VIDEO_PREPROCESSOR: json.dumps(shared | video).encode(),
    }
