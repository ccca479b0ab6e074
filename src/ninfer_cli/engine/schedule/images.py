"""What a prompt's images change in a sequence: its embeddings, its positions and its key in the prefix cache."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.base.image import PlacedImage
from ninfer_cli.ops.backend import Tower
from ninfer_cli.ops.batch import Embedded
from ninfer_cli.ops.protocol import Floats

SIGN_BIT = np.int32(-(2**31))


class PromptImages:
    """An image's tokens share one time, and count rows and columns from it. The text after it goes on from its
    longer side, so that text's positions fall behind its indices by `shift`.
    """

    def __init__(self, placed: Iterable[PlacedImage], tower: Tower) -> None:
        self._placed = sorted(placed, key=lambda each: each.start)
        self._tower = tower
        self._unfinished: tuple[PlacedImage, Floats] | None = None
        """The image in which the latest span ended."""
        self.end = self._placed[-1].end
        self.shift = -sum(map(_skipped, self._placed))

    def sign(self, tokens: NDArray[np.int32]) -> None:
        """Replace the placeholders in `tokens`, a prefix of the sequence, with their image's digest as negative ids."""
        for each in self._placed:
            own = tokens[each.start : each.end]
            own[:] = np.resize(np.frombuffer(each.image.digest, np.int32) | SIGN_BIT, len(own))

    def positions(self, start: int, end: int) -> NDArray[np.int32]:
        positions = np.tile(np.arange(start, end, dtype=np.int32), (3, 1))
        for each in self._placed:
            positions[:, max(each.end - start, 0) :] -= _skipped(each)
        for each, first, last in self._within(start, end):
            inside = np.arange(first - each.start, last - each.start, dtype=np.int32)
            own = positions[:, first - start : last - start]
            own -= inside
            own[1:] += np.divmod(inside, each.image.columns)
        return positions

    def embedded(self, start: int, end: int) -> list[Embedded]:
        """Return the image rows of these tokens. The tower encodes each image when a span first reaches it."""
        found = []
        for each, first, last in self._within(start, end):
            unfinished, self._unfinished = self._unfinished, None
            rows = unfinished[1] if unfinished and unfinished[0] is each else self._tower.encode(each.image)
            found.append(Embedded(first - start, rows[first - each.start : last - each.start]))
            if last < each.end:
                self._unfinished = each, rows
        return found

    def _within(self, start: int, end: int) -> Iterator[tuple[PlacedImage, int, int]]:
        for each in self._placed:
            if (first := max(start, each.start)) < (last := min(end, each.end)):
                yield each, first, last


def _skipped(placed: PlacedImage) -> int:
    image = placed.image
    return image.tokens - max(image.rows, image.columns)
