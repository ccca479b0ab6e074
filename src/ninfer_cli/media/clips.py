"""From an image's or a video's bytes to images. What it will cost is known before anything is decoded."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
from PIL import Image

from ninfer_cli.base.image import CHANNELS, ImageInput
from ninfer_cli.media.images import decode_image, image_size
from ninfer_cli.media.limits import Budget
from ninfer_cli.media.preprocessor import PreprocessorConfig
from ninfer_cli.media.sizing import Grid, image_grid, sample_frames, video_grid
from ninfer_cli.media.video import decode_frames, survey_video


@dataclass(frozen=True)
class Outline:
    tokens_per_image: int
    times: tuple[float, ...] = ()
    """For a video, the middle of each image in seconds."""

    @property
    def tokens(self) -> int:
        return self.tokens_per_image * (len(self.times) or 1)


@dataclass(frozen=True)
class Clip:
    """A decoded image or video."""

    outline: Outline
    images: tuple[ImageInput, ...]


@dataclass(frozen=True)
class Planned:
    outline: Outline
    decode: Callable[[], Iterator[ImageInput]]


def plan_image(data: bytes, recipe: PreprocessorConfig) -> Planned:
    def decode() -> Iterator[ImageInput]:
        image = decode_image(data)
        yield _image_input([image], _turned(grid, (width, height), image), recipe)

    width, height = image_size(data)
    grid = image_grid(height, width, recipe)
    return Planned(Outline(math.prod(grid)), decode)


def plan_video(data: bytes, recipe: PreprocessorConfig, budget: Budget) -> Planned:
    def decode() -> Iterator[ImageInput]:
        frames = decode_frames(data, indices, budget)
        while group := list(islice(frames, depth)):
            yield _image_input(group, _turned(grid, (footage.width, footage.height), group[0]), recipe)

    footage, depth = survey_video(data, budget), recipe.geometry.frames
    indices, times = sample_frames(footage, recipe)
    grid = video_grid(footage.height, footage.width, len(indices), recipe)
    groups = (times[start : start + depth] for start in range(0, len(times), depth))
    return Planned(Outline(math.prod(grid), tuple((group[0] + group[-1]) / 2 for group in groups)), decode)


def _turned(grid: Grid, stored: tuple[int, int], upright: Image.Image) -> Grid:
    return grid[::-1] if (stored[0] > stored[1]) != (upright.width > upright.height) else grid


def _image_input(frames: Sequence[Image.Image], grid: Grid, recipe: PreprocessorConfig) -> ImageInput:
    """The last frame repeats if there are too few."""
    (rows, columns), shape = grid, recipe.geometry
    merge, size = shape.merge, shape.patch_size
    patches = np.empty((rows, columns, merge, merge, CHANNELS, shape.frames, size, size), np.uint8)
    for at, frame in enumerate(frames):
        pixels = np.asarray(frame.resize((columns * shape.side, rows * shape.side), Image.Resampling.BICUBIC))
        tiles = pixels.reshape(rows, merge, size, columns, merge, size, CHANNELS, 1)
        patches[:, :, :, :, :, at:] = tiles.transpose(0, 3, 1, 4, 6, 7, 2, 5)
    flat = patches.reshape(rows, columns, merge * merge, CHANNELS, -1)
    flat.flags.writeable = False
    digest = hashlib.sha256(repr((patches.shape, recipe.mean, recipe.deviation)).encode())
    digest.update(flat.data)
    return ImageInput(rows, columns, flat, recipe.mean, recipe.deviation, digest.digest())
