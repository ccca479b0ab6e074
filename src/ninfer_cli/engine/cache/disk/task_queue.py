"""How the disk's threads get the engine's thread to do what only it may."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

Result = TypeVar("Result")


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
