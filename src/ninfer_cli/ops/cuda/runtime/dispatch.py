"""Routes are data: each operation lists its candidate schedules, and a table may name the one for a band of widths."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

from ninfer_cli.gpu.device import Card

ANY_WIDTH = 2**31 - 1

Table: TypeAlias = Mapping[str, Sequence[tuple[int, str]]]
"""For an operation's key, (last width, candidate) in rising order. A name that is not a candidate means the default."""

Candidate = TypeVar("Candidate", covariant=True)


class Operation(Protocol[Candidate]):
    """One kind of launch at one shape. Equal operations have equal keys, and can be hashed."""

    @property
    def key(self) -> str: ...

    @property
    def bands(self) -> Sequence[int]:
        """The last width of each, up to `ANY_WIDTH`."""

    def candidates(self, card: Card, band: int) -> Mapping[str, Candidate]:
        """By name, the default first. All of them fit the card."""


def choice(rows: Sequence[tuple[int, str]], band: int) -> str:
    """The name that one key's rows of a `Table` give a band, or ""."""
    return next((name for last, name in rows if band <= last), "")


def first_width(bands: Sequence[int], band: int) -> int:
    return max((last for last in bands if last < band), default=0) + 1


class Routes:
    def __init__(self, card: Card, table: Table | None = None) -> None:
        self._card = card
        self._table = table or {}
        self.picked: dict[tuple[Operation[Any], int], Any] = {}
        """The candidate in use for each operation and band that has been asked for."""
        self.watcher: Callable[[Operation[Any], int], None] | None = None
        """Is told the operation and band of every pick, which is how calibration knows whose launches follow."""

    def pick(self, operation: Operation[Candidate], width: int) -> Candidate:
        band = self.round_up(width, operation.bands)
        if self.watcher is not None:
            self.watcher(operation, band)
        if (operation, band) not in self.picked:
            candidates = operation.candidates(self._card, band)
            name = choice(self._table.get(operation.key, ()), band)
            self.picked[operation, band] = candidates[name if name in candidates else next(iter(candidates))]
        candidate: Candidate = self.picked[operation, band]
        return candidate

    def round_up(self, width: int, limits: Sequence[int]) -> int:
        return next(limit for limit in limits if width <= limit)


class WidestRoutes(Routes):
    """One route for every width."""

    def round_up(self, width: int, limits: Sequence[int]) -> int:
        return ANY_WIDTH
