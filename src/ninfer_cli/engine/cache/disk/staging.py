"""How pages pass between the cache and the I/O threads: staging buffers, and tasks for the engine's thread."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, TypeVar

from ninfer_cli.engine.cache.disk.formats import Pieces
from ninfer_cli.ops.backend import Copier

STAGING_BYTES = 256 << 20
MIN_PAGES, MAX_PAGES = 4, 256
READERS = 8
WRITER_SHARE = 8
"""Each of the writer's two buffers gets one in this many of the staging pages."""

Result = TypeVar("Result")


class StagingBuffer(NamedTuple):
    """Host pages that belong to one I/O thread."""

    numbers: list[int]
    pieces: list[Pieces]


def staging_pages(page_bytes: int) -> int:
    return min(max(STAGING_BYTES // page_bytes, MIN_PAGES), MAX_PAGES)


class Staging:
    def __init__(self, copier: Copier, pages: range) -> None:
        def buffer(numbers: range) -> StagingBuffer:
            return StagingBuffer(list(numbers), [copier.host_page(number) for number in numbers])

        self.tasks = TaskQueue()
        self.page_bytes = sum(piece.nbytes for piece in copier.host_page(pages[0]))
        size = max(len(pages) // WRITER_SHARE, 1)
        self.writing = [buffer(pages[:size]), buffer(pages[size : 2 * size])]
        pages = pages[2 * size :]
        size = max(len(pages) // READERS, 1)
        self.reading = [buffer(pages[index * size :][:size]) for index in range(min(READERS, len(pages)))]


class TaskQueue:
    """Tasks for the engine's thread, which runs them in order. After `close`, each raises `CancelledError`."""

    def __init__(self) -> None:
        self.wake: Callable[[], None] = lambda: None
        self.closed = False
        self._queue: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
        self._asking = threading.Lock()
        self._waiting = threading.Lock()

    def ask(self, task: Callable[[], Result]) -> Future[Result]:
        answer: Future[Result] = Future()
        with self._asking:
            if self.closed:
                raise CancelledError
            self._queue.put((task, answer))
        self.wake()
        return answer

    def tell(self, task: Callable[[], None]) -> None:
        with suppress(CancelledError):
            self.ask(task)

    def wait_for_copies(self, answer: Future[Callable[[], None] | None]) -> None:
        """Wait for a task that returns a `Copier.mark`, and then for that mark. None means that it was cancelled."""
        mark = answer.result()
        if mark is None:
            raise CancelledError
        with self._waiting:  # The driver spins while it waits, and one core is enough for that.
            mark()

    def run(self, timeout: float = 0) -> None:
        """Run the queued tasks, or wait up to `timeout` seconds for one."""
        with suppress(Empty):
            for _ in range(max(self._queue.qsize(), timeout > 0)):
                task, answer = self._queue.get(timeout=timeout)
                try:
                    answer.set_result(task())
                finally:
                    answer.cancel()

    def close(self) -> None:
        with self._asking:
            self.closed = True
        while not self._queue.empty():
            self._queue.get()[1].cancel()
