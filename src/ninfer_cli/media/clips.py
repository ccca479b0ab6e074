"""Turns an image's or a video's bytes into `ImageInput`s. The token count is known before anything is decoded."""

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
from ninfer_cli.media.video import decode_frames, probe_video


@dataclass(frozen=True)
class ClipShape:
    tokens_per_image: int
    times: tuple[float, ...] = ()
    """For a video, the time at the middle of each group of frames, in seconds."""

    @property
    def tokens(self) -> int:
        return self.tokens_per_image * (len(self.times) or 1)


@dataclass(frozen=True)
class Clip:
    """A decoded image or video."""

    outline: ClipShape
    images: tuple[ImageInput, ...]


@dataclass(frozen=True)
class PlannedClip:
    outline: ClipShape
    decode: Callable[[], Iterator[ImageInput]]


def plan_image(data: bytes, config: PreprocessorConfig) -> PlannedClip:
    def decode() -> Iterator[ImageInput]:
        image = decode_image(data)
        yield _image_input([image], _upright_grid(grid, (width, height), image), config)

    width, height = image_size(data)
    grid = image_grid(height, width, config)
    return PlannedClip(ClipShape(math.prod(grid)), decode)


def plan_video(data: bytes, config: PreprocessorConfig, budget: Budget) -> PlannedClip:
    def decode() -> Iterator[ImageInput]:
        frames = decode_frames(data, indices, budget)
        while group := list(islice(frames, depth)):
            yield _image_input(group, _upright_grid(grid, (video.width, video.height), group[0]), config)

    video, depth = probe_video(data, budget), config.geometry.frames
    indices, times = sample_frames(video, config)
    grid = video_grid(video.height, video.width, len(indices), config)
    groups = (times[start : start + depth] for start in range(0, len(times), depth))
    return PlannedClip(ClipShape(math.prod(grid), tuple((group[0] + group[-1]) / 2 for group in groups)), decode)


def _upright_grid(grid: Grid, stored: tuple[int, int], upright: Image.Image) -> Grid:
    return grid[::-1] if (stored[0] > stored[1]) != (upright.width > upright.height) else grid


def _image_input(frames: Sequence[Image.Image], grid: Grid, config: PreprocessorConfig) -> ImageInput:
    """Resize frames and cut them into patches. The last frame repeats if there are too few."""
    (rows, columns), shape = grid, config.geometry
    merge, size = shape.merge, shape.patch_size
    patches = np.empty((rows, columns, merge, merge, CHANNELS, shape.frames, size, size), np.uint8)
    for at, frame in enumerate(frames):
        pixels = np.asarray(frame.resize((columns * shape.side, rows * shape.side), Image.Resampling.BICUBIC))
        tiles = pixels.reshape(rows, merge, size, columns, merge, size, CHANNELS, 1)
        patches[:, :, :, :, :, at:] = tiles.transpose(0, 3, 1, 4, 6, 7, 2, 5)
    flat = patches.reshape(rows, columns, merge * merge, CHANNELS, -1)
    flat.flags.writeable = False
    digest = hashlib.sha256(repr((patches.shape, config.mean, config.deviation)).encode())
    digest.update(flat.data)
    return ImageInput(rows, columns, flat, config.mean, config.deviation, digest.digest())
