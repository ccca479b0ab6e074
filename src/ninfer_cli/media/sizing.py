"""Chooses the frames that the tower sees, and their size. Within `max_tokens` these are the choices of transformers.

Swapping the sides that a function is given swaps those that it returns, so tokens can be counted before the rotation
is known.
"""

import math

import numpy as np

from ninfer_cli.media.preprocessor import PreprocessorConfig
from ninfer_cli.media.video import Footage

MIN_IMAGE_TOKENS = 16
"""A video loses frames before an image's share of its tokens falls below this."""

Grid = tuple[int, int]
"""Rows and columns of tokens."""


def image_grid(height: int, width: int, recipe: PreprocessorConfig) -> Grid:
    most = min(recipe.max_pixels, recipe.max_tokens * recipe.geometry.side**2)
    return _within(_fitted(height, width, 1, 1, most, recipe), recipe.max_tokens)


def video_grid(height: int, width: int, frames: int, recipe: PreprocessorConfig) -> Grid:
    side, depth = recipe.geometry.side, recipe.geometry.frames
    frames, most = max(frames, depth), recipe.max_pixels
    if recipe.frame_tokens is not None:
        most = frames * max(min(recipe.frame_tokens * side**2, most // frames), int(recipe.min_pixels * 1.05))
    if min(height, width) < side:
        growth = side / min(height, width)
        height, width = int(height * growth), int(width * growth)
    most = min(most, recipe.max_tokens * depth * side**2)
    grid = _fitted(height, width, frames, round(frames / depth) * depth, most, recipe)
    return _within(grid, recipe.max_tokens // math.ceil(frames / depth))


def sample_frames(footage: Footage, recipe: PreprocessorConfig) -> tuple[list[int], list[float]]:
    """The indices of frames that are evenly spread in time, and their times."""
    seconds = footage.frames / footage.rate if footage.times is None else footage.times[-1]
    affordable = recipe.max_tokens // MIN_IMAGE_TOKENS * recipe.geometry.frames
    count = min(max(int(seconds * recipe.rate), recipe.min_frames), recipe.max_frames, affordable)
    if footage.times is None:
        indices = np.linspace(0, footage.frames - 1, min(count, footage.frames)).round().astype(int)
        return indices.tolist(), (indices / footage.rate).tolist()
    times = np.linspace(0, seconds, count)
    return (np.searchsorted(footage.times, times, side="right") - 1).tolist(), times.tolist()


def _fitted(
    height: int, width: int, frames: int, charged_frames: int, max_pixels: int, recipe: PreprocessorConfig
) -> Grid:
    side, pixels = recipe.geometry.side, frames * height * width
    rows, columns = round(height / side), round(width / side)
    charged = charged_frames * rows * columns * side**2
    if charged > max_pixels:
        excess = math.sqrt(pixels / max_pixels)
        return max(1, math.floor(height / excess / side)), max(1, math.floor(width / excess / side))
    if charged < recipe.min_pixels:
        growth = math.sqrt(recipe.min_pixels / pixels)
        return math.ceil(height * growth / side), math.ceil(width * growth / side)
    return rows, columns


def _within(grid: Grid, tokens: int) -> Grid:
    """Rounding up, or a side that cannot go below one token, may have left it too large."""
    rows, columns = grid
    if rows * columns <= tokens:
        return grid
    excess = math.sqrt(rows * columns / tokens)
    rows, columns = (min(max(1, math.floor(count / excess)), tokens) for count in grid)
    return rows, columns
