"""The thread that writes entries to the disk and evicts old ones."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue

from ninfer_cli.engine.cache.disk.backlog import Backlog
from ninfer_cli.engine.cache.disk.folder import Folder
from ninfer_cli.engine.cache.disk.formats import (
    BLOCK,
    BLOCK_MAGIC,
    DiskAddress,
    Pieces,
    Record,
    new_name,
    record_bytes,
    write_page,
)
from ninfer_cli.engine.cache.disk.index import PageIndex, longest
from ninfer_cli.engine.cache.disk.staging import Staging, StagingBuffer
from ninfer_cli.engine.cache.pools import Page
from ninfer_cli.engine.cache.prefix import Entry
from ninfer_cli.ops.backend import Copier
from ninfer_cli.ops.batch import PAGE_TOKENS

BLOCK_PAGES = 64
"""The most pages in a block, which stays on disk while any of its pages is needed."""
TICK_SECONDS = 1.0
"""How often the writer looks for delayed entries that are due, and for other servers' files."""


class DiskWriter(threading.Thread):
    """The writer pins no page of the cache: if an entry is evicted while it is being written, the write is dropped."""

    def __init__(
        self, folder: Folder, copier: Copier, staging: Staging, page_index: PageIndex, snapshot_pages: int
    ) -> None:
        super().__init__(name="disk writer", daemon=True)
        self.backlog = Backlog(self._gain, snapshot_pages, folder.budget, time.monotonic())
        self._folder = folder
        self._copier = copier
        self._staging = staging
        self._tasks = staging.tasks
        self._page_index = page_index
        self._stats = folder.stats
        self._snapshot_pages = snapshot_pages
        self._wakeup = threading.Event()
        self._purges: SimpleQueue[frozenset[bytes]] = SimpleQueue()
        self._stopping = False
        self.purge()

    def offer(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            self.backlog.offer(entry)
        self._wakeup.set()

    def purge(self, keys: frozenset[bytes] = frozenset()) -> None:
        """Ask the thread to delete the records with these keys, and every invalid file."""
        self._purges.put(keys)
        self._wakeup.set()

    def finish(self) -> None:
        """Ask the thread to write what is left and end."""
        self._stopping = True
        self._wakeup.set()

    def run(self) -> None:
        while not self._tasks.closed:
            self._wakeup.clear()
            stopping = self._stopping
            if not self._purges.empty():
                with self._counting_failures():
                    self._tidy(frozenset().union(*(self._purges.get() for _ in range(self._purges.qsize()))))
            elif entry := self.backlog.take(time.monotonic(), stopping):
                before = self._stats.written_bytes
                with self._counting_failures():
                    self._write(entry)
                self.backlog.done(self._stats.written_bytes - before)
            elif stopping:
                return
            elif not self._wakeup.wait(TICK_SECONDS):
                with self._counting_failures():
                    self._folder.refresh()

    @contextmanager
    def _counting_failures(self) -> Iterator[None]:
        try:
            yield
        except CancelledError:
            pass
        except Exception as error:
            self._stats.fail("write", error)

    def _gain(self, entry: Entry) -> int:
        """The tokens that the entry would add to the disk. If it is there already, its record counts as used."""
        found = longest(self._folder, entry.key, self._snapshot_pages)
        gain = len(entry.tokens) - (found.length if found else 0)
        if found and not gain:
            self._folder.touch(found.record)
        return gain

    def _tidy(self, keys: frozenset[bytes]) -> None:
        with self._folder.locked(lambda: self._tasks.closed):
            self._folder.invalidate(keys)
            self._folder.make_room()

    def _write(self, entry: Entry) -> None:
        folder = self._folder
        with folder.locked(lambda: self._tasks.closed or entry.forgotten):
            if not self._gain(entry):
                return
            contained: list[Record] = []
            try:
                folder.add(Record.of(entry.key, self._write_pages(entry)))
                self._stats.writes += 1
                if not self._snapshot_pages:
                    contained = [record for record in folder.records if entry.key.startswith(record.key)]
            finally:
                folder.scan()
                folder.make_room(obsolete=contained)

    def _write_pages(self, entry: Entry) -> list[DiskAddress]:
        """Write the pages that are not on disk yet. The partial last page and the snapshot get their own block."""
        folder, page_bytes = self._folder, self._staging.page_bytes
        pages, whole = entry.pages + entry.snapshot, len(entry.tokens) // PAGE_TOKENS
        known = enumerate(map(self._page_index.address_of, pages[:whole]))
        addresses = {index: address for index, address in known if address and folder.has_block(address.block)}
        new = [index for index in range(len(pages)) if index not in addresses]
        shared = sum(index < whole for index in new)
        runs = [new[first : min(first + BLOCK_PAGES, shared)] for first in range(0, shared, BLOCK_PAGES)]
        runs += [new[shared:]] if new[shared:] else []
        size = len(new) * page_bytes + len(runs) * len(BLOCK_MAGIC) + record_bytes(entry.key, len(pages))
        folder.make_room(size, kept={address.block for address in addresses.values()})
        staged = self._staged(entry, new)
        for run in runs:
            with folder.create(name := new_name(BLOCK)) as file:
                file.write(BLOCK_MAGIC)
                for number, index in enumerate(run):
                    addresses[index] = DiskAddress(name, number, write_page(file, next(staged)))
                    self._stats.written_bytes += page_bytes
        ordered = [addresses[index] for index in range(len(pages))]
        self._tasks.ask(partial(self._page_index.note, pages[:whole], ordered[:whole])).result()
        return ordered

    def _staged(self, entry: Entry, indices: list[int]) -> Iterator[Pieces]:
        """Copy the entry's pages at `indices` to the host. One buffer is filled while the other is written."""
        buffers, pages = self._staging.writing, entry.pages + entry.snapshot
        size = len(buffers[0].numbers)
        parts = [indices[first : first + size] for first in range(0, len(indices), size)]

        def ask(index: int) -> Future[Callable[[], None] | None]:
            own = [pages[at] for at in parts[index]]
            return self._tasks.ask(partial(self._download, entry, own, buffers[index % 2]))

        following = ask(0)
        for index, part in enumerate(parts):
            filled = following
            if index + 1 < len(parts):
                following = ask(index + 1)
            self._tasks.wait_for_copies(filled)
            for at, number, pieces in zip(part, *buffers[index % 2], strict=False):
                self._clear_stale(entry, at, number)
                yield pieces

    def _clear_stale(self, entry: Entry, index: int, host_page: int) -> None:
        """Whatever the entry does not use of a page may come from other conversations, and must not be written."""
        length = len(entry.tokens)
        if index < len(entry.pages):
            self._copier.clear_stale_kv(host_page, min(length - index * PAGE_TOKENS, PAGE_TOKENS))
        else:
            self._copier.clear_stale_state(host_page, index - len(entry.pages), length)

    def _download(self, entry: Entry, pages: list[Page], buffer: StagingBuffer) -> Callable[[], None] | None:
        """Queue the copy to a staging buffer. This runs on the engine's thread, as pages can move."""
        if entry.forgotten:
            return None
        self._copier.copy_pages([page.number for page in pages], buffer.numbers[: len(pages)])
        return self._copier.mark()
