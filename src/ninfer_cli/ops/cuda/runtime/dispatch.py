"""Chooses kernel configs. Each operation lists candidates, and a table may name the one for a bucket of sizes.

A size is a pass's tokens for GEMMs and MoE layers, and its spans for attention and DeltaNet.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

from ninfer_cli.gpu.device import Card

LAST_BUCKET = 2**31 - 1

DispatchTable: TypeAlias = Mapping[str, Sequence[tuple[int, str]]]
"""Each operation's key has rows of (last size, candidate) in rising order. An unknown name means the default."""

Candidate = TypeVar("Candidate", covariant=True)


class Operation(Protocol[Candidate]):
    """One kind of launch at one shape. Equal operations have equal keys, and can be hashed."""

    @property
    def key(self) -> str: ...

    @property
    def buckets(self) -> Sequence[int]:
        """The last size of each bucket, up to `LAST_BUCKET`."""

    def candidates(self, card: Card, bucket: int) -> Mapping[str, Candidate]:
        """Return the configs that fit the card, by name, with the default first."""


def choice(rows: Sequence[tuple[int, str]], bucket: int) -> str:
    """Return the candidate that one key's rows of a `DispatchTable` name for a bucket, or an empty string."""
    return next((name for last, name in rows if bucket <= last), "")


def bucket_start(buckets: Sequence[int], bucket: int) -> int:
    return max((last for last in buckets if last < bucket), default=0) + 1


class Dispatcher:
    def __init__(self, card: Card, table: DispatchTable | None = None) -> None:
        self._card = card
        self._table = table or {}
        self.picked: dict[tuple[Operation[Any], int], Any] = {}
        """The candidate in use for each operation and bucket that has been asked for."""
        self.watcher: Callable[[Operation[Any], int], None] | None = None
        """A callback for every pick, by which autotuning knows whose launches follow."""

    def pick(self, operation: Operation[Candidate], size: int) -> Candidate:
        bucket = self.round_up(size, operation.buckets)
        if self.watcher is not None:
            self.watcher(operation, bucket)
        if (operation, bucket) not in self.picked:
            candidates = operation.candidates(self._card, bucket)
            name = choice(self._table.get(operation.key, ()), bucket)
            self.picked[operation, bucket] = candidates[name if name in candidates else next(iter(candidates))]
        candidate: Candidate = self.picked[operation, bucket]
        return candidate

    def round_up(self, size: int, buckets: Sequence[int]) -> int:
        return next(last for last in buckets if size <= last)


class SingleConfigDispatcher(Dispatcher):
    """A dispatcher that gives every size the last bucket's config."""

    def round_up(self, size: int, buckets: Sequence[int]) -> int:
        return LAST_BUCKET
