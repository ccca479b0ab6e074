"""Routes are data: each operation lists its candidate schedules, and a table may name the one for a band of widths."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

from ninfer_cli.gpu.device import Card

LAST_BUCKET = 2**31 - 1

DispatchTable: TypeAlias = Mapping[str, Sequence[tuple[int, str]]]
"""For an operation's key, (last width, candidate) in rising order. A name that is not a candidate means the default."""

Candidate = TypeVar("Candidate", covariant=True)


class Operation(Protocol[Candidate]):
    """One kind of launch at one shape. Equal operations have equal keys, and can be hashed."""

    @property
    def key(self) -> str: ...

    @property
    def buckets(self) -> Sequence[int]:
        """The last width of each, up to `LAST_BUCKET`."""

    def candidates(self, card: Card, bucket: int) -> Mapping[str, Candidate]:
        """By name, the default first. All of them fit the card."""


def choice(rows: Sequence[tuple[int, str]], bucket: int) -> str:
    """The name that one key's rows of a `DispatchTable` give a band, or ""."""
    return next((name for last, name in rows if bucket <= last), "")


def bucket_start(buckets: Sequence[int], bucket: int) -> int:
    return max((last for last in buckets if last < bucket), default=0) + 1


class Dispatcher:
    def __init__(self, card: Card, table: DispatchTable | None = None) -> None:
        self._card = card
        self._table = table or {}
        self.picked: dict[tuple[Operation[Any], int], Any] = {}
        """The candidate in use for each operation and band that has been asked for."""
        self.watcher: Callable[[Operation[Any], int], None] | None = None
        """Is told the operation and band of every pick, which is how calibration knows whose launches follow."""

    def pick(self, operation: Operation[Candidate], width: int) -> Candidate:
        bucket = self.round_up(width, operation.buckets)
        if self.watcher is not None:
            self.watcher(operation, bucket)
        if (operation, bucket) not in self.picked:
            candidates = operation.candidates(self._card, bucket)
            name = choice(self._table.get(operation.key, ()), bucket)
            self.picked[operation, bucket] = candidates[name if name in candidates else next(iter(candidates))]
        candidate: Candidate = self.picked[operation, bucket]
        return candidate

    def round_up(self, width: int, limits: Sequence[int]) -> int:
        return next(limit for limit in limits if width <= limit)


class SingleConfigDispatcher(Dispatcher):
    """One route for every width."""

    def round_up(self, width: int, limits: Sequence[int]) -> int:
        return LAST_BUCKET
