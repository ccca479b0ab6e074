"""The vision tower on the GPU beside the reference's.

Its blocks all run the same kernels, so both are cut to the first. Rounding then has no depth in which to grow.
"""

from collections.abc import Iterator
from dataclasses import replace
from math import isqrt

import numpy as np

from ninfer_cli.base.image import CHANNELS, ImageInput
from ninfer_cli.base.progress import Progress
from ninfer_cli.ops.backend import Backend
from ninfer_cli.ops.protocol import Floats
from ninfer_cli.ops.reference.vision import ReferenceTower
from ninfer_cli.ops.vision import TowerWeights

IMAGE_TOKENS = 16 * 17
"""The larger image's tokens. It fills a card without splitting attention's keys, which the smaller does split."""
MEAN, DEVIATION = (0.4, 0.5, 0.6), (0.3, 0.25, 0.2)
"""The values differ by channel, so that a mix-up of channels shows."""


class TwinTowers:
    def __init__(self, backend: Backend, weights: TowerWeights, max_tokens: int) -> None:
        self._weights = replace(weights, blocks=weights.blocks[:1])
        self._max_tokens = max_tokens
        self.on_gpu = backend.tower(self._weights, max_tokens)

    def cases(self, progress: Progress) -> Iterator[tuple[ImageInput, Floats]]:
        """Yield images of noise, each with the reference's features."""
        reference, random = ReferenceTower(self._weights), np.random.default_rng(0)
        reference.start(progress)
        patch = (self._weights.merge**2, CHANNELS, self._weights.embedding.weights[0].shape[1] // CHANNELS)
        side = isqrt(self._max_tokens)
        for grid in ((side, self._max_tokens // side), (min(side, 2), 1)):
            image = ImageInput(*grid, random.integers(0, 256, (*grid, *patch), np.uint8), MEAN, DEVIATION, b"")
            yield image, reference.encode(image)
