"""A card that is described but not present, for finding out which kernels a model would load on it."""

from collections.abc import Callable, Collection, Sequence
from math import inf
from typing import NoReturn

import numpy as np

from ninfer_cli.base.progress import Progress
from ninfer_cli.gpu.device import NULL, Argument, Bytes, Card, Gemm, Grid, Kernel, Pointer
from ninfer_cli.gpu.tiers import TIERS, architecture, nearest_tier

AMPLE_BYTES = 1 << 50


class CannotLoadError(Exception):
    """Ends a start at the point where it asks for its kernels, which is before it reads any weights."""

    def __init__(self, kernels: Collection[Kernel]) -> None:
        super().__init__("an absent card loads no kernels")
        self.kernels = list(dict.fromkeys(kernels))


def absent_card(capability: int, sm_count: int | None = None) -> Card:
    """Describe a card with its tier's limits, after NINFER_TIER. `sm_count` defaults to that of the usual card."""
    tier = TIERS[nearest_tier(capability)]
    sm_count = sm_count or tier.sm_count
    card = Card(architecture(capability), capability, sm_count, tier.block_shared_bytes, tier.pdl)
    return card.with_forced_tier()


class AbsentDevice:
    """A `Device` that stores and runs nothing. Its memory is unlimited unless `free` bytes are stated."""

    def __init__(self, card: Card, free: int = AMPLE_BYTES) -> None:
        self.card = card
        self._free = free

    def free_bytes(self) -> int:
        return self._free

    def allocate(self, size: int) -> Pointer:
        return NULL

    def pinned(self, size: int) -> Bytes:
        return np.zeros(size, np.uint8)

    def mapped(self, size: int) -> Pointer:
        return NULL

    def map_weights(self, sizes: Sequence[int], progress: Progress) -> list[Pointer]:
        return [NULL] * len(sizes)

    def upload(self, target: Pointer, source: Bytes) -> None:
        """There is no memory to write."""

    def clear(self, target: Pointer, size: int) -> None:
        """There is no memory to write."""

    def mark(self) -> Callable[[], None]:
        return lambda: None

    def follow(self, mark: Callable[[], None]) -> None:
        """There is no work to hold back."""

    def close(self) -> None:
        """Nothing is held."""

    def load(self, kernels: Collection[Kernel], progress: Progress, seconds: float = inf) -> NoReturn:
        raise CannotLoadError(kernels)

    def launch(self, kernel: Kernel, grid: Grid, arguments: Sequence[Argument], pdl: bool = True) -> NoReturn:
        raise CannotLoadError([kernel])

    def download(self, target: Bytes, source: Pointer) -> NoReturn:
        raise AssertionError("an absent card has no results")

    def gemm(self, gemm: Gemm) -> NoReturn:
        raise AssertionError("an absent card multiplies nothing")

    def fork(self, record: Callable[[], object]) -> NoReturn:
        raise AssertionError("an absent card has no streams")

    def timestamp(self) -> NoReturn:
        raise AssertionError("an absent card has no clock")

    def seconds_between(self, start: object, end: object) -> NoReturn:
        raise AssertionError("an absent card has no clock")

    def capture(self, record: Callable[[], object]) -> NoReturn:
        raise AssertionError("an absent card has no graphs")
