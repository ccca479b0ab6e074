"""Runs the rendering worker. In a thread, lexers would take the GIL from the engine, and could not be stopped."""

import asyncio
import atexit
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from ninfer_cli.server.http.errors import OVERLOADED, ApiError

MAX_REQUESTS = 16
"""The one that is being rendered, and those that wait."""
MAX_SECONDS = 10.0
COMMAND = (sys.executable, "-P", "-m", "ninfer_cli.server.rendering.worker")


class Renderer:
    """The worker starts with the first request, and ends when this process closes its pipe."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "render")
        self._places = threading.Semaphore(MAX_REQUESTS)
        self._worker: subprocess.Popen[bytes] | None = None
        atexit.register(self.close)

    async def render(self, items: list[dict[str, Any]]) -> list[bytes]:
        """Give each item's result as JSON. It is null for those that the worker did not finish in time."""
        if not self._places.acquire(blocking=False):
            raise ApiError(429, OVERLOADED, "too much is waiting to be rendered", headers={"retry-after": "1"})
        try:
            return await asyncio.wrap_future(self._thread.submit(self._exchange, items))
        finally:
            self._places.release()

    def close(self) -> None:
        worker, self._worker = self._worker, None
        if worker is not None:
            with suppress(OSError), worker:
                worker.kill()

    def _exchange(self, items: list[dict[str, Any]]) -> list[bytes]:
        if self._worker is None or self._worker.poll() is not None:
            self.close()
            pipe, nowhere = subprocess.PIPE, subprocess.DEVNULL  # A traceback could put an answer into the log.
            self._worker = subprocess.Popen(COMMAND, stdin=pipe, stdout=pipe, stderr=nowhere, start_new_session=True)
        worker = self._worker
        results: list[bytes] = []
        assert worker.stdin is not None
        assert worker.stdout is not None
        deadline = threading.Timer(MAX_SECONDS, worker.kill)
        deadline.start()
        with suppress(OSError):
            worker.stdin.write(json.dumps(items).encode() + b"\n")
            worker.stdin.flush()
            while len(results) < len(items) and (line := worker.stdout.readline()).endswith(b"\n"):
                results.append(line.rstrip())
        deadline.cancel()
        if len(results) < len(items):
            self.close()
        return results + [b"null"] * (len(items) - len(results))
