"""Chooses the frames that the tower sees, and their size. Within `max_tokens` these are the choices of transformers.

Swapping the sides that a function is given swaps those that it returns, so tokens can be counted before the rotation
is known.
"""

import math

import numpy as np

from ninfer_cli.media.preprocessor import PreprocessorConfig
from ninfer_cli.media.video import VideoInfo

MIN_IMAGE_TOKENS = 16
"""A video is sampled more sparsely rather than give a group of frames fewer tokens than this."""

Grid = tuple[int, int]
"""Rows and columns of tokens."""


def image_grid(height: int, width: int, config: PreprocessorConfig) -> Grid:
    most = min(config.max_pixels, config.max_tokens * config.geometry.side**2)
    return _shrink(_smart_resize(height, width, 1, 1, most, config), config.max_tokens)


def video_grid(height: int, width: int, frames: int, config: PreprocessorConfig) -> Grid:
    side, depth = config.geometry.side, config.geometry.frames
    frames, most = max(frames, depth), config.max_pixels
    if config.frame_tokens is not None:
        most = frames * max(min(config.frame_tokens * side**2, most // frames), int(config.min_pixels * 1.05))
    if min(height, width) < side:
        growth = side / min(height, width)
        height, width = int(height * growth), int(width * growth)
    most = min(most, config.max_tokens * depth * side**2)
    grid = _smart_resize(height, width, frames, round(frames / depth) * depth, most, config)
    return _shrink(grid, config.max_tokens // math.ceil(frames / depth))


def sample_frames(video: VideoInfo, config: PreprocessorConfig) -> tuple[list[int], list[float]]:
    """The indices of frames that are evenly spread in time, and their times."""
    seconds = video.frames / video.rate if video.times is None else video.times[-1]
    affordable = config.max_tokens // MIN_IMAGE_TOKENS * config.geometry.frames
    count = min(max(int(seconds * config.rate), config.min_frames), config.max_frames, affordable)
    if video.times is None:
        indices = np.linspace(0, video.frames - 1, min(count, video.frames)).round().astype(int)
        return indices.tolist(), (indices / video.rate).tolist()
    times = np.linspace(0, seconds, count)
    return (np.searchsorted(video.times, times, side="right") - 1).tolist(), times.tolist()


def _smart_resize(
    height: int, width: int, frames: int, charged_frames: int, max_pixels: int, config: PreprocessorConfig
) -> Grid:
    side, pixels = config.geometry.side, frames * height * width
    rows, columns = round(height / side), round(width / side)
    charged = charged_frames * rows * columns * side**2
    if charged > max_pixels:
        excess = math.sqrt(pixels / max_pixels)
        return max(1, math.floor(height / excess / side)), max(1, math.floor(width / excess / side))
    if charged < config.min_pixels:
        growth = math.sqrt(config.min_pixels / pixels)
        return math.ceil(height * growth / side), math.ceil(width * growth / side)
    return rows, columns


def _shrink(grid: Grid, tokens: int) -> Grid:
    """Shrink a grid to at most `tokens`. Rounding up, or a side of one token, may have left it too large."""
    rows, columns = grid
    if rows * columns <= tokens:
        return grid
    excess = math.sqrt(rows * columns / tokens)
    rows, columns = (min(max(1, math.floor(count / excess)), tokens) for count in grid)
    return rows, columns
