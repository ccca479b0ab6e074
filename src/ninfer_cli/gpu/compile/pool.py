"""A queue of kernels, which workers compile in the background."""

import os
import threading
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from contextlib import closing
from typing import TypeAlias

from ninfer_cli.base.memory import MIB, free_host_bytes
from ninfer_cli.gpu.compile.worker import Worker
from ninfer_cli.gpu.device import Kernel

MAX_WORKERS = 16
WORKER_BYTES = 256 * MIB
"""The host memory that must be free for each worker."""
IDLE_SECONDS = 2.0
"""A worker that has had nothing to do for this long ends."""

Job: TypeAlias = Callable[[Worker], bytes]


class CompilerPool:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queue: dict[Kernel, tuple[Job, Future[bytes]]] = {}
        self._workers: dict[Worker, threading.Thread] = {}
        self._busy = 0
        self._closed = False

    def submit(self, jobs: Mapping[Kernel, Job]) -> dict[Kernel, Future[bytes]]:
        """Queue kernels that are not in the queue yet, behind those that are."""
        futures = {kernel: Future[bytes]() for kernel in jobs}
        limit = max(min(usable_cores(), MAX_WORKERS, free_host_bytes() // WORKER_BYTES), 1)
        with self._changed:
            self._queue |= {kernel: (job, futures[kernel]) for kernel, job in jobs.items()}
            while len(self._workers) < min(limit, self._busy + len(self._queue)):
                worker = Worker()
                self._workers[worker] = threading.Thread(target=self._work, args=(worker,), name="nvrtc", daemon=True)
                self._workers[worker].start()
            self._changed.notify_all()
        return futures

    def hurry(self, wanted: Collection[Kernel]) -> None:
        """Move these to the front, and then those that were queued after them: the rest of their pass."""
        with self._changed:
            order = list(self._queue)
            first = next((index for index, kernel in enumerate(order) if kernel in wanted), 0)
            order = sorted(order[first:] + order[:first], key=lambda kernel: kernel not in wanted)
            self._queue = {kernel: self._queue[kernel] for kernel in order}

    def close(self) -> None:
        """Drop the queue, and end the workers at once."""
        with self._changed:
            self._closed = True
            self._queue.clear()
            workers = dict(self._workers)
            self._changed.notify_all()
        for worker in workers:
            worker.kill()
        for thread in workers.values():
            thread.join()

    def _work(self, worker: Worker) -> None:
        with closing(worker):
            while taken := self._take(worker):
                job, future = taken
                try:
                    future.set_result(job(worker))
                except Exception as error:
                    future.set_exception(error)
                with self._changed:
                    self._busy -= 1

    def _take(self, worker: Worker) -> tuple[Job, Future[bytes]] | None:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._closed, IDLE_SECONDS)
            if not self._queue:
                del self._workers[worker]
                return None
            self._busy += 1
            return self._queue.pop(next(iter(self._queue)))


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
