"""Chooses a request's replica: the one that has its prefix cached, or else the least loaded."""

import itertools
import time
from collections import OrderedDict
from collections.abc import Sequence
from typing import TypeVar
from weakref import WeakKeyDictionary

from ninfer_cli.server.replicas.affinity import PrefixAffinity
from ninfer_cli.server.replicas.pool import Replica

MAX_ENTRIES = 65_536
MAX_LENGTHS = 4_096
MAX_HOLDERS = 8
MAX_LOAD = 2
"""At this many open requests per slot, a prefix is recomputed on another replica rather than waited for."""

Key = TypeVar("Key")
Value = TypeVar("Value")


class RoutingPolicy:
    """Remembers where prefixes and stored responses went, in LRU tables."""

    def __init__(self) -> None:
        self.prefixes: OrderedDict[bytes, tuple[str, ...]] = OrderedDict()
        """For each digest, the ids of the replicas that were sent that prefix."""
        self.responses: OrderedDict[bytes, str] = OrderedDict()
        self.lengths: OrderedDict[int, None] = OrderedDict()
        self._clock = itertools.count(1)
        self._last_begun: WeakKeyDictionary[Replica, int] = WeakKeyDictionary()

    def choose(self, affinity: PrefixAffinity, replicas: Sequence[Replica]) -> Replica:
        if affinity.stored and affinity.stored in self.responses:
            self.responses.move_to_end(affinity.stored)
            replicas = [replica for replica in replicas if replica.id == self.responses[affinity.stored]] or replicas
        now = time.monotonic()
        replicas = [replica for replica in replicas if replica.avoid_until <= now] or replicas
        least_loaded = self._least_loaded(replicas)
        if any(digest in self.prefixes for digest in affinity.answered):
            longest = next(d for d in reversed(affinity.answered + affinity.unanswered) if d in self.prefixes)
            holder = self._holder(longest, replicas)
            if holder and (_load(holder) < MAX_LOAD or _load(least_loaded) >= 1):
                return holder
        elif affinity.unanswered:  # A repeated request: a retry, or a burst that must not queue on one replica.
            holder = self._holder(affinity.unanswered[-1], replicas)
            if holder and _load(holder) < 1 and len(holder.open) <= len(least_loaded.open) + 1:
                return holder
        return least_loaded

    def note(self, affinity: PrefixAffinity, replica: Replica) -> None:
        """Record that `replica` is being asked to generate for this request."""
        if affinity.stored is None and not any(digest in self.prefixes for digest in affinity.answered):
            self._last_begun[replica] = next(self._clock)
        for mark in affinity.marks:
            others = [holder for holder in self.prefixes.get(mark, ()) if holder != replica.id]
            _put(self.prefixes, mark, (replica.id, *others)[:MAX_HOLDERS], MAX_ENTRIES)
        if affinity.length:
            _put(self.lengths, affinity.length, None, MAX_LENGTHS)

    def note_response(self, digest: bytes, replica: Replica) -> None:
        _put(self.responses, digest, replica.id, MAX_ENTRIES)

    def _holder(self, digest: bytes, replicas: Sequence[Replica]) -> Replica | None:
        by_id = {replica.id: replica for replica in replicas}
        holders = [by_id[holder] for holder in self.prefixes.get(digest, ()) if holder in by_id]
        return min(holders, key=_load, default=None)

    def _least_loaded(self, replicas: Sequence[Replica]) -> Replica:
        """Ties go round robin, so that conversations are spread even if they begin one at a time."""
        return min(replicas, key=lambda replica: (_load(replica), self._last_begun.get(replica, 0)))


def _load(replica: Replica) -> float:
    return len(replica.open) / replica.slots


def _put(table: OrderedDict[Key, Value], key: Key, value: Value, limit: int) -> None:
    table[key] = value
    table.move_to_end(key)
    if len(table) > limit:
        table.popitem(last=False)
