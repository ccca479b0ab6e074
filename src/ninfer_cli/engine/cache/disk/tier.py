"""Keeps entries of the prefix cache on disk, and brings them back for the prompts that begin with them."""

import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass
from weakref import WeakSet

from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.memory import GIB
from ninfer_cli.engine.cache.disk.folder import Folder
from ninfer_cli.engine.cache.disk.formats import DiskAddress
from ninfer_cli.engine.cache.disk.index import Found, PageIndex, longest, shortened
from ninfer_cli.engine.cache.disk.readers import DiskReaders, PendingRead
from ninfer_cli.engine.cache.disk.staging import Staging
from ninfer_cli.engine.cache.disk.writer import DiskWriter
from ninfer_cli.engine.cache.pools import pages_for
from ninfer_cli.engine.cache.prefix import Entry, PrefixCache
from ninfer_cli.engine.options import DiskOptions
from ninfer_cli.engine.schedule.sequence import Sequence
from ninfer_cli.ops.backend import Copier
from ninfer_cli.ops.batch import PAGE_TOKENS

log = logging.getLogger("ninfer")

MIN_RESTORED = 32
"""A restore must cover at least this many more tokens than the cache in memory."""
READ_PER_SAVED = 4
"""A restore may read this many pages for each page of prefill that it saves."""
RESTORE_SECONDS = 8.0
SLOWEST_BYTES_PER_SECOND = 500e6
"""A restore's deadline is `RESTORE_SECONDS` plus its bytes at this rate. Missing it pauses restores."""
IDLE_SECONDS = 0.005
"""The longest that a step with no pass to run waits for the readers."""
FLUSH_SECONDS = 30.0
JOIN_SECONDS = 2.0


@dataclass(frozen=True)
class _Restore:
    sequence: Sequence
    entry: Entry
    addresses: list[DiskAddress]
    """The addresses of the entry's full pages."""
    reading: PendingRead
    deadline: float


class DiskTier:
    """The engine thread's side of the disk tier. It does no file I/O after `__init__`, and one restore at a time."""

    def __init__(
        self, options: DiskOptions, key: str, copier: Copier, cache: PrefixCache, pages: range, snapshot_pages: int
    ) -> None:
        """`pages` are host pages that nothing else uses."""
        self.folder = folder = Folder(options.path, key, int(options.gib * GIB))
        self.stats = folder.stats
        self._restores = options.restore
        self._cache = cache
        self._snapshot_pages = snapshot_pages
        self._staging = staging = Staging(copier, pages)
        self.tasks = staging.tasks
        self._page_index = PageIndex()
        self._writer = DiskWriter(folder, copier, staging, self._page_index, snapshot_pages)
        self._readers = DiskReaders(folder, copier, staging)
        self._restore: _Restore | None = None
        self._tried: WeakSet[Sequence] = WeakSet()
        self._paused_until = 0.0
        self._released: list[bytes] = []
        try:
            folder.scan()
        except OSError as error:
            self.stats.fail("read", error)
        log.info("%s holds %d entries for this model and these settings", options.path, len(folder.records))
        for thread in (self._writer, *self._readers.threads):
            thread.start()

    @property
    def pending(self) -> int:
        return len(self._released) + self._writer.backlog.pending

    def offer(self, keys: Iterable[bytes]) -> None:
        """Offer the entries of a finished sequence for writing."""
        self._released += sorted(keys, key=len)

    def invalidate(self, keys: Iterable[bytes]) -> None:
        if keys := frozenset(keys):
            self.folder.invalidate(keys)
            self._writer.purge(keys)

    def is_restoring(self, sequence: Sequence) -> bool:
        return self._restore is not None and self._restore.sequence is sequence

    def delays(self, sequence: Sequence, key: bytes, reusable: int) -> bool:
        """Whether a sequence that has `reusable` tokens cached in memory should wait for a restore. May start one."""
        if not self._restores or sequence in self._tried or time.monotonic() < self._paused_until:
            return False
        key = shortened(key, len(sequence.tokens) - 1)
        found = longest(self.folder, key, self._snapshot_pages, beyond=reusable + MIN_RESTORED - 1)
        if found is None:
            return False
        return self._restore is not None or self._begin(sequence, found, reusable)

    def abandon(self) -> bool:
        """End the restore, if there is one, and release its pages. Its sequence gets no other."""
        if self._restore is None:
            return False
        self._tried.add(self._restore.sequence)
        self._end(self._restore)
        return True

    def poll(self, idle: bool = False) -> bool:
        """Run the I/O threads' tasks, and return whether a restore has ended.

        Every pass that was queued before the latest `offer` must have been read, since it may yet show a NaN.
        """
        if self._released:
            self._writer.offer([entry for key in dict.fromkeys(self._released) if (entry := self._cache.get(key))])
            self._released.clear()
        restore = self._restore
        self.tasks.run(IDLE_SECONDS if idle and restore and restore.reading.missing else 0)
        if restore is None:
            return False
        if not self.folder.trusts(restore.reading.record):  # Another record may still serve.
            self._end(restore)
            self._writer.purge()
        elif not restore.reading.missing:
            self._complete(restore)
        elif restore.reading.failed:
            self.abandon()
        elif time.monotonic() > restore.deadline:
            self.stats.fail("read", NinferError("the disk is too slow"))
            self._paused_until = time.monotonic() + RESTORE_SECONDS
            self.abandon()
        return self._restore is None

    def flush(self) -> None:
        """Write what is left, for at most `FLUSH_SECONDS`. Nothing is written afterwards."""
        self.poll()
        if self.pending:
            log.info("writing the prefix cache to %s, for up to %g s", self.folder.root, FLUSH_SECONDS)
        self._writer.finish()
        deadline = time.monotonic() + FLUSH_SECONDS
        while self._writer.is_alive() and time.monotonic() < deadline:
            self.tasks.run(IDLE_SECONDS)

    def close(self) -> bool:
        """Stop the threads, and return whether they ended. One that hangs on the disk still uses host pages."""
        self.abandon()
        self.tasks.close()
        self._writer.finish()
        self._readers.finish()
        threads, deadline = (self._writer, *self._readers.threads), time.monotonic() + JOIN_SECONDS
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
        return not any(thread.is_alive() for thread in threads)

    def _begin(self, sequence: Sequence, found: Found, reusable: int) -> bool:
        record, length = found
        addresses = record.addresses()
        own, snapshot = addresses[: pages_for(length)], addresses[len(addresses) - self._snapshot_pages :]
        held = [self._page_index.page_at(address) for address in own]
        if held.count(None) > READ_PER_SAVED * pages_for(length - reusable):
            return False
        entry = self._cache.reserve(shortened(record.key, length), held)
        if entry is None:
            return False
        load = [(address, page) for address, page, had in zip(own, entry.pages, held, strict=True) if had is None]
        load += zip(snapshot, entry.snapshot, strict=True)
        deadline = time.monotonic() + RESTORE_SECONDS + len(load) * self._staging.page_bytes / SLOWEST_BYTES_PER_SECOND
        reading = self._readers.read(record, load)
        self._restore = _Restore(sequence, entry, own[: length // PAGE_TOKENS], reading, deadline)
        return True

    def _complete(self, restore: _Restore) -> None:
        entry = restore.entry
        self._cache.adopt(entry)
        self._page_index.note(entry.pages[: len(restore.addresses)], restore.addresses)
        restore.sequence.entries.append(restore.reading.record.key)  # It may be longer than the entry's.
        self.stats.restores += 1
        self.stats.restored_tokens += len(entry.tokens)
        self.abandon()

    def _end(self, restore: _Restore) -> None:
        restore.reading.wanted = False
        self._restore = None
        self._cache.release_reserved()
