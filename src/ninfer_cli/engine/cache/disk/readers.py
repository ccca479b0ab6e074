"""The threads that read an entry back."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from queue import SimpleQueue

from ninfer_cli.engine.cache.disk.folder import TRANSIENT_ERRORS, Folder
from ninfer_cli.engine.cache.disk.formats import DamagedError, DiskAddress, Record, check_block, read_page
from ninfer_cli.engine.cache.disk.staging import Staging, StagingBuffer
from ninfer_cli.engine.cache.pools import Page
from ninfer_cli.ops.backend import Copier


@dataclass(eq=False)
class PendingRead:
    """The progress of one restore. Only the engine's thread changes it."""

    record: Record
    missing: int
    """Pages whose upload is yet to be queued."""
    wanted: bool = True
    """Once this is False nothing is uploaded, so the pages can be released while a read is still running."""
    failed: bool = False


Load = list[tuple[DiskAddress, Page]]


class DiskReaders:
    """Each thread fills its own staging buffer, queues its upload, and waits for that while the others read."""

    def __init__(self, folder: Folder, copier: Copier, staging: Staging) -> None:
        self._folder = folder
        self._copier = copier
        self._tasks = staging.tasks
        self._buffer_pages = len(staging.reading[0].numbers)
        self._loads: SimpleQueue[tuple[PendingRead, Load] | None] = SimpleQueue()
        self.threads = [
            threading.Thread(target=self._run, args=(buffer,), name="disk reader", daemon=True)
            for buffer in staging.reading
        ]

    def read(self, record: Record, pages: Load) -> PendingRead:
        reading = PendingRead(record, len(pages))
        for first in range(0, len(pages), self._buffer_pages):
            self._loads.put((reading, pages[first : first + self._buffer_pages]))
        return reading

    def finish(self) -> None:
        for _ in self.threads:
            self._loads.put(None)

    def _run(self, buffer: StagingBuffer) -> None:
        while work := self._loads.get():
            reading, load = work
            if not reading.wanted:
                continue
            try:
                self._fill(buffer, load)
                self._folder.touch(reading.record)
                self._tasks.wait_for_copies(self._tasks.ask(partial(self._upload, reading, buffer, load)))
            except CancelledError:
                pass
            except Exception as error:
                self._folder.stats.fail("read", error)
                self._tasks.tell(partial(setattr, reading, "failed", True))

    def _fill(self, buffer: StagingBuffer, load: Load) -> None:
        targets = zip((address for address, _ in load), buffer.pieces, strict=False)
        for block, own in groupby(targets, key=lambda target: target[0].block):
            try:
                with open(self._folder.namespace / block, "rb") as file:
                    check_block(file)
                    for address, pieces in own:
                        read_page(file, address, pieces)
            except (DamagedError, OSError) as error:
                if getattr(error, "errno", None) not in TRANSIENT_ERRORS:
                    self._folder.invalid.add(block)
                raise

    def _upload(self, reading: PendingRead, buffer: StagingBuffer, load: Load) -> Callable[[], None] | None:
        """Queue the copy from a staging buffer. This runs on the engine's thread."""
        if not reading.wanted:
            return None
        self._copier.copy_pages(buffer.numbers[: len(load)], [page.number for _, page in load])
        reading.missing -= len(load)
        return self._copier.mark()
