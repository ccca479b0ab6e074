"""Who holds which KV page and state slot."""

from collections.abc import Iterable

from ninfer_cli.ops.batch import PAGE_TOKENS


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class Pool:
    """The numbers below `size`. Those given back are taken first, so that untouched memory stays untouched."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._free = list(range(size - 1, -1, -1))

    @property
    def free(self) -> int:
        return len(self._free)

    def take(self, count: int) -> list[int]:
        """`count` must not be above `free`."""
        return [self._free.pop() for _ in range(count)]

    def give_back(self, numbers: Iterable[int]) -> None:
        self._free.extend(sorted(numbers, reverse=True))
