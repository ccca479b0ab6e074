"""The threads that read an entry back."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from queue import SimpleQueue

from ninfer_cli.engine.cache.disk.folder import PASSING_ERRORS, Folder
from ninfer_cli.engine.cache.disk.formats import DamagedError, Place, Record, check_block, read_page
from ninfer_cli.engine.cache.disk.staging import Staging, Tray
from ninfer_cli.engine.cache.disk.stats import Figures
from ninfer_cli.engine.cache.disk.task_queue import Errands
from ninfer_cli.engine.cache.pools import Page
from ninfer_cli.ops.protocol import Copier


@dataclass(eq=False)
class Reading:
    """Only the engine's thread changes it."""

    record: Record
    missing: int
    """Pages whose upload is yet to be queued."""
    wanted: bool = True
    """Once it is not, its pages are left alone, so they can be given back while a read is still under way."""
    failed: bool = False


Load = list[tuple[Place, Page]]


class Readers:
    """Each fills its own tray, has it uploaded, and waits for that while the others read."""

    def __init__(self, folder: Folder, copier: Copier, staging: Staging, errands: Errands, figures: Figures) -> None:
        self._folder = folder
        self._copier = copier
        self._errands = errands
        self._figures = figures
        self._tray_pages = len(staging.reading[0].numbers)
        self._loads: SimpleQueue[tuple[Reading, Load] | None] = SimpleQueue()
        self.threads = [
            threading.Thread(target=self._run, args=(tray,), name="disk reader", daemon=True)
            for tray in staging.reading
        ]

    def read(self, record: Record, pages: Load) -> Reading:
        reading = Reading(record, len(pages))
        for first in range(0, len(pages), self._tray_pages):
            self._loads.put((reading, pages[first : first + self._tray_pages]))
        return reading

    def finish(self) -> None:
        for _ in self.threads:
            self._loads.put(None)

    def _run(self, tray: Tray) -> None:
        while work := self._loads.get():
            reading, load = work
            if not reading.wanted:
                continue
            try:
                self._fill(tray, load)
                self._folder.touch(reading.record)
                self._errands.wait_for_copies(self._errands.ask(partial(self._upload, reading, tray, load)))
            except CancelledError:
                pass
            except Exception as error:
                self._figures.fail("read", error)
                self._errands.tell(partial(setattr, reading, "failed", True))

    def _fill(self, tray: Tray, load: Load) -> None:
        targets = zip((place for place, _ in load), tray.pieces, strict=False)
        for block, own in groupby(targets, key=lambda target: target[0].block):
            try:
                with open(self._folder.shelf / block, "rb") as file:
                    check_block(file)
                    for place, pieces in own:
                        read_page(file, place, pieces)
            except (DamagedError, OSError) as error:
                if getattr(error, "errno", None) not in PASSING_ERRORS:
                    self._folder.shunned.add(block)
                raise

    def _upload(self, reading: Reading, tray: Tray, load: Load) -> Callable[[], None] | None:
        """On the engine's thread."""
        if not reading.wanted:
            return None
        self._copier.copy_pages(tray.numbers[: len(load)], [page.number for _, page in load])
        reading.missing -= len(load)
        return self._copier.mark()
