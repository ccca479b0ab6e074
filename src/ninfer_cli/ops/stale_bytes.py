"""Clears the bytes of a KV page or a state snapshot that its sequence did not write, or will never read again.

Pages and slots are handed on as they are, so those bytes may come from any earlier sequence.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Flags: TypeAlias = NDArray[np.bool_]


class Region(NamedTuple):
    """One buffer's part of a page or of a slot's state. Position p of a sequence is stored in row p % `rows`.

    With the defaults, every byte is always in use.
    """

    size: int
    rows: int = 1
    reach: int = 1
    """How many of the latest positions are read again."""
    byte_flags: Callable[[Flags], Flags] | None = None
    """Turns a flag for each row into a flag for each byte. Without it, the rows lie end to end."""


def clear_stale(pieces: Sequence[NDArray[np.uint8]], regions: Iterable[Region], length: int, index: int = 0) -> None:
    """Zero all that a sequence of `length` tokens does not use, in page `index` of regions that lie end to end.

    `pieces` are the memory of that page.
    """
    offset, regions = index * sum(piece.size for piece in pieces), list(regions)
    for piece in pieces:
        _clear_piece(piece, regions, length, offset)
        offset += piece.size


def _clear_piece(rest: NDArray[np.uint8], regions: list[Region], length: int, offset: int) -> None:
    for region in regions:
        if offset >= region.size:
            offset -= region.size
            continue
        part, rest = np.split(rest, [region.size - offset])
        used = np.zeros(region.rows, np.bool_)
        used[np.arange(max(length - region.reach, 0), length) % region.rows] = True
        if not used.all():
            flags = region.byte_flags(used) if region.byte_flags else used.repeat(region.size // region.rows)
            part *= flags[offset : offset + part.size]
        if not rest.size:
            return
        offset = 0
    rest.fill(0)
