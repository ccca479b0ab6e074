"""An image, or two frames of a video, as the vision tower takes it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

CHANNELS = 3


@dataclass(frozen=True, eq=False)
class ImageInput:
    """A preprocessed image: a row-major grid of tokens, each of which covers a row-major square of patches."""

    rows: int
    columns: int
    patches: NDArray[np.uint8]
    """[rows, columns, patches in a token, CHANNELS, frames * pixels of a patch]. A still image repeats its frame."""
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    """`mean` and `deviation` are per channel: the tower is given `(byte / 255 - mean) / deviation`."""
    digest: bytes
    """The SHA-256 of all the other fields."""

    @property
    def tokens(self) -> int:
        return self.rows * self.columns


class PlacedImage(NamedTuple):
    """An image in a prompt, whose tokens from `start` on are placeholders for it."""

    start: int
    image: ImageInput

    @property
    def end(self) -> int:
        return self.start + self.image.tokens
