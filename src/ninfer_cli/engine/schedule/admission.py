"""Decides which sequences hold a slot and pages: admission from the prefix cache, growth, preemption and release."""

from bisect import insort
from collections import deque
from dataclasses import dataclass, field

from ninfer_cli.engine.cache.disk.tier import DiskTier
from ninfer_cli.engine.cache.pools import PageStore, Pool, pages_for
from ninfer_cli.engine.cache.prefix import LADDER_TOKENS, NO_MATCH, Match, PrefixCache, common_length, tokens_of
from ninfer_cli.engine.schedule.sequence import Sequence
from ninfer_cli.ops.backend import Backend

MIN_SAVED_TOKENS = 32
"""The shortest prefix that is cached. Fewer tokens take about one pass, so a snapshot would gain nothing."""
BRANCH_TOKENS = 256
"""A snapshot is taken where a prompt diverges from a cached one, if it would have saved this many tokens."""


@dataclass
class SequenceManager:
    """Admits sequences first come, first served, and gives them pages as they grow.

    When pages run out the newest sequence is preempted, to resume from the prefix cache or be recomputed. The oldest
    always fits. A sequence that waits for the disk is overtaken, but has a slot kept for it.
    """

    backend: Backend
    slots: Pool
    store: PageStore
    cache: PrefixCache
    context: int
    margin: int
    """Each sequence holds pages for this many tokens beyond its next plain pass, up to `context` tokens."""
    disk: DiskTier | None
    waiting: deque[Sequence] = field(default_factory=deque)
    running: list[Sequence] = field(default_factory=list)
    """The oldest first."""
    preemptions: int = 0
    _uncommitted: dict[Sequence, int] = field(default_factory=dict)
    """The tokens of the latest round that are counted in `cached`, but are not in the slot's state yet."""
    _settled: bool = True
    """Whether nothing has happened since the last `admit` that could let a sequence in."""

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self.running or sequence in self.waiting

    def enqueue(self, sequence: Sequence) -> None:
        """Queue a new sequence, or note that a known one has more to do."""
        if sequence not in self:
            self.waiting.append(sequence)
        self._settled = False

    def open_slot(self, sequence: Sequence) -> None:
        """Give the backend the sampling and the tokens of a sequence, if it holds a slot."""
        if sequence in self.running:
            self.backend.open_slot(sequence.slot, sequence.sampling, sequence.sampled, sequence.tokens)

    def admit(self) -> None:
        if self._settled:
            return
        self._settled = True
        delayed = 0
        for sequence in [sequence for sequence in self.waiting if sequence.remaining]:
            if self.slots.free <= delayed:
                return
            if self.disk and self.disk.is_restoring(sequence):
                delayed += 1
                continue
            key = sequence.cache_key(len(sequence.tokens))
            match = self.cache.find(key) if sequence.reuses else NO_MATCH
            if sequence.reuses and self._follows_another(key, match.length):
                continue
            # A page to spare for each running sequence keeps a newcomer from being preempted at once.
            needed = self._pages_for(len(sequence.tokens)) - self.cache.pages_in_use(match) + len(self.running)
            if needed > self.store.available:
                return
            if self.disk and sequence.reuses and self.disk.delays(sequence, key, match.length):
                delayed += 1
            else:
                self._start(sequence, match)

    def poll_disk(self, idle: bool = False) -> None:
        """Poll the disk tier. Every pass that was queued before the latest `release` must have been read."""
        if self.disk and self.disk.poll(idle):
            self._settled = False

    def abandon_restore(self) -> bool:
        """Take back the pages that are being filled from the disk, if there are any."""
        if self.disk is None or not self.disk.abandon():
            return False
        self._settled = False
        return True

    def supply_pages(self, may_preempt: bool) -> bool:
        """Give each running sequence the pages for its next pass. Preemption is safe only if no pass is queued."""
        while short := [(sequence, count) for sequence in self.running if (count := self._missing(sequence)) > 0]:
            if sum(count for _, count in short) <= self.store.available:
                for sequence, count in short:
                    sequence.add_pages(self.cache.take(count))
                break
            if self.abandon_restore():
                continue
            if not may_preempt:
                return False
            self.preemptions += 1
            self.waiting.appendleft(self.running[-1])
            self._free(self.running[-1])
        return True

    def save_if_due(self, sequence: Sequence) -> None:
        """Cache the sequence if the pass just queued ends at its next snapshot position."""
        if sequence.snapshot_at[:1] == [sequence.cached]:
            del sequence.snapshot_at[0]
            self._save(sequence)

    def accept(self, sequence: Sequence, start: int, count: int) -> None:
        """Accept `count` tokens of a round. They are committed late, so that `release` can still cut them."""
        sequence.cached = start + count
        self._uncommitted[sequence] = count

    def commit(self) -> None:
        """Apply the accepted tokens to the slots' recurrent state. Call it before queueing a pass."""
        if self._uncommitted:
            self.backend.commit({sequence.slot: count for sequence, count in self._uncommitted.items()})
            self._uncommitted.clear()

    def release(self, sequence: Sequence, length: int | None = None) -> None:
        """Passes run in order, so the slot and pages can be handed on while a queued pass still uses them."""
        if length is not None and length < sequence.cached and (count := self._uncommitted.get(sequence)):
            start = sequence.cached - count
            kept = max(length - start, 1)
            sequence.acceptance.withdraw(count - 1, kept - 1)
            self.accept(sequence, start, kept)
        sequence.remaining = 0
        self._settled = False
        if sequence in self.waiting:
            self.waiting.remove(sequence)
        elif sequence in self.running:
            self._free(sequence)
        if self.disk and self.disk.is_restoring(sequence):
            self.abandon_restore()
        if self.disk and sequence.reuses:
            self.disk.offer(sequence.entries)

    def invalidate(self, sequence: Sequence) -> None:
        """Release a sequence whose state is not finite, and drop every cache entry that it read or wrote."""
        sequence.reuses = False
        self.release(sequence)
        for key in sequence.entries:
            self.cache.forget(key)
        if self.disk:
            self.disk.invalidate(sequence.entries)

    def _pages_for(self, length: int) -> int:
        return pages_for(min(length + self.margin, self.context))

    def _missing(self, sequence: Sequence) -> int:
        return self._pages_for(sequence.next_length) - len(sequence.pages)

    def _follows_another(self, key: bytes, reusable: int) -> bool:
        """Whether to wait for a running prompt that is about to cache enough of this one."""
        tokens = tokens_of(key)
        for other in self.running:
            if other.reuses and other.prefilling and key.startswith(other.salt):
                common = min(common_length(tokens_of(other.cache_key(other.given)), tokens), len(tokens) - 1)
                if any(reusable + MIN_SAVED_TOKENS <= position <= common for position in other.snapshot_at):
                    return True
                if common >= max(reusable, other.cached) + BRANCH_TOKENS:
                    insort(other.snapshot_at, common)
                    return True
        return False

    def _start(self, sequence: Sequence, match: Match) -> None:
        self.waiting.remove(sequence)
        self.running.append(sequence)
        sequence.slot = self.slots.take()
        sequence.given, sequence.cached = len(sequence.tokens), match.length
        self.open_slot(sequence)
        if not sequence.started:
            sequence.started = True
            sequence.reused = sequence.processed = match.length
            self.cache.reprioritise(match, sequence.given, sequence.breakpoints)
        sequence.add_pages(self.cache.resume(match, sequence.slot))
        sequence.add_pages(self.cache.take(self._missing(sequence)))
        if match.entry is not None:
            sequence.entries.append(match.entry.key)
        if sequence.reuses:
            sequence.snapshot_at = _snapshot_positions(sequence, match)

    def _save(self, sequence: Sequence, branched_from: bytes | None = None) -> None:
        key = sequence.cache_key(sequence.cached)
        self.cache.save(key, sequence.slot, sequence.pages, branched_from)
        sequence.entries.append(key)
        self._settled = False

    def _free(self, sequence: Sequence) -> None:
        """Cache a sequence and free its slot and pages. If a pass queued ahead fed its stop token, that is cached."""
        count = self._uncommitted.pop(sequence, 0)
        if sequence.reuses and MIN_SAVED_TOKENS <= sequence.cached <= len(sequence.tokens):
            if count:
                self.backend.commit({sequence.slot: count})
            self._save(sequence, sequence.entries[-1] if sequence.entries else None)
        self.running.remove(sequence)
        self.slots.give_back(sequence.slot)
        self.store.unpin(sequence.pages)
        sequence.pages, sequence.table, sequence.snapshot_at = [], sequence.table[:0], []
        self._settled = False


def _snapshot_positions(sequence: Sequence, match: Match) -> list[int]:
    """Where to take snapshots: at breakpoints, where the prompt leaves the cache, and on the snapshot ladder."""
    snapshot_at = set(sequence.breakpoints)
    if match.known >= match.length + BRANCH_TOKENS:
        snapshot_at.add(match.known)
    distance = LADDER_TOKENS
    while (level := (sequence.given - distance) // LADDER_TOKENS * LADDER_TOKENS) >= match.length + LADDER_TOKENS:
        snapshot_at.add(level)
        distance *= 2
    return sorted(at for at in snapshot_at if max(match.length + 1, MIN_SAVED_TOKENS) <= at < sequence.given)
