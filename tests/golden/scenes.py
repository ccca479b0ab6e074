"""Prompts with images for the seeded Qwen3.5. `golden(VISION)` has each one's `_features` and `_logits`."""

import hashlib
from typing import NamedTuple

import numpy as np

from ninfer_cli.base.image import CHANNELS, ImageInput, PlacedImage
from tests.golden.models import TOKEN_IDS, VISION_CONFIG

VISION = "vision"
PLACEHOLDER = 0
LAST_TEXT = 8


class Scene(NamedTuple):
    token_ids: list[int]
    images: list[PlacedImage]
    video: bool


def noise(rows, columns, seed=0, patch_size=VISION_CONFIG["patch_size"]):
    patches = np.random.RandomState(seed).randint(0, 256, (rows, columns, 4, CHANNELS, 2 * patch_size**2), np.uint8)
    return ImageInput(rows, columns, patches, (0.5, 0.4, 0.6), (0.5, 0.3, 0.4), hashlib.sha256(patches).digest())


def scene(*grids, video=False, seed=0):
    token_ids, images, text = [], [], iter(TOKEN_IDS)
    for index, (rows, columns) in enumerate(grids):
        token_ids += [next(text) for _ in range(3)]
        images.append(PlacedImage(len(token_ids), noise(rows, columns, seed + index)))
        token_ids += [PLACEHOLDER] * (rows * columns)
    return Scene(token_ids + [next(text) for _ in range(LAST_TEXT)], images, video)


SCENES = {
    "image": scene((5, 8)),
    "several": scene((6, 3), (1, 1), (2, 7)),
    "video": scene((3, 4), (3, 4), (3, 4), video=True),
}
