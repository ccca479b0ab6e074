"""Runs a batch: checks its files, and keeps the engine supplied with the lines that have no result yet."""

import asyncio
import logging
import os
import signal
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.progress import Progress
from ninfer_cli.server.batch.client import Client
from ninfer_cli.server.batch.index import Entry, Index, temporary_index
from ninfer_cli.server.batch.output import Output, locked
from ninfer_cli.server.batch.requests import EXAMPLE, BadLineError, Line, read_lines
from ninfer_cli.server.batch.results import Result
from ninfer_cli.server.http.errors import OVERLOADED
from ninfer_cli.server.options import ServerOptions
from ninfer_cli.server.served_model import Loaded

MIN_WAITING = 16
"""As many lines wait as there are slots, and at least this many, so a slot that comes free is taken at once."""
MAX_OPEN_BYTES = 128 << 20
"""No further line is begun while the open ones are larger than this."""
SKIPPED_AT_ONCE = 1000
"""Open requests and Ctrl-C get their turn after this many lines that are already done."""
MAX_WARNINGS = 10
STOP_SECONDS = 10
"""How long the end of a run waits for the engine's last step."""

log = logging.getLogger("ninfer")


@dataclass(frozen=True)
class Summary:
    """`--json` prints these fields. Those after `failed` count only this run."""

    lines: int
    succeeded: int
    failed: int
    resumed: int
    """Lines whose results an earlier run made."""
    processor: str | None
    """What the model ran on, if it was loaded."""
    prompt_tokens: int
    completion_tokens: int
    seconds: float
    """All of the time but for fetching and loading the model."""


class Batch:
    """An input, and an output whose lock is held. `open_batch` makes one."""

    def __init__(self, source: Path, target: Path, index: Index, descriptor: int, progress: Progress) -> None:
        self._source, self._target = source, target
        self._index = index
        self._descriptor = descriptor
        self._progress = progress
        self._lines = self._done = self._warnings = 0
        self._seconds = 0.0

    def check_input(self) -> None:
        """Index the input. One without a single request is most likely the wrong file, and is refused."""
        problem, bad, read, size = None, 0, 0, self._source.stat().st_size
        with self._timed():
            for line in read_lines(self._source):
                self._progress("reading", min(read, size - 1), size, "B")
                try:
                    custom_id: str | None = line.request().custom_id
                except BadLineError as error:
                    problem, bad, custom_id = problem or str(error), bad + 1, error.custom_id
                self._index.add(line.number, line.digest, custom_id)
                self._lines, read = self._lines + 1, read + len(line.data or b"")
            self._progress("reading", size, size, "B")
        if bad == self._lines:
            cause = problem or "it is empty"
            raise NinferError(f"{self._source} has no request: {cause}; each line must be one object like {EXAMPLE}")

    def run(
        self,
        fingerprint: str,
        load: Callable[[], AbstractContextManager[Loaded]],
        options: ServerOptions,
        *,
        retry_failed: bool,
    ) -> Summary:
        """Give every line a result. The model is loaded only if some line lacks one."""
        output = Output(self._target, self._descriptor, self._index, fingerprint)
        with self._timed():
            output.resume(retry_failed=retry_failed)
        self._done = resumed = self._index.counts()[1]
        if resumed:
            log.info("%s has results for %s of the %s lines", self._target, f"{resumed:,}", f"{self._lines:,}")
        work: tuple[str | None, int, int] = None, 0, 0
        if resumed < self._lines:
            work = self._answer(output, load, options)
        with self._timed():
            output.finish(lambda done, total: self._progress("sorting", done, total, "lines"))
        lines, done, failed = self._index.counts()
        return Summary(lines, done - failed, failed, resumed, *work, self._seconds)

    def _answer(
        self, output: Output, load: Callable[[], AbstractContextManager[Loaded]], options: ServerOptions
    ) -> tuple[str, int, int]:
        """Returns the processor, and the counts of prompt tokens and of new ones."""
        with ExitStack() as model, asyncio.Runner() as runner:
            loaded = model.enter_context(load())
            client = Client(loaded, options, runner.get_loop())
            client.engine.start()
            try:
                with self._timed():
                    _run_until_interrupted(runner.get_loop(), self._supply(client, output))
            finally:
                client.close()
                unload = model.pop_all()
                client.engine.join(STOP_SECONDS)
                if not client.engine.is_alive():  # A GPU that hangs would never let it close.
                    unload.close()
        return loaded.runtime.description, client.counter.prompt_tokens, client.counter.completion_tokens

    async def _supply(self, client: Client, output: Output) -> None:
        """A line that finds the queue full, as when lines ask for many choices, is tried again with fewer open."""
        widest = width = client.slots + max(client.slots, MIN_WAITING)
        unanswered, refused = self._unanswered(), deque[tuple[Line, Entry]]()
        running: dict[asyncio.Task[Result], tuple[Line, Entry, bool]] = {}
        finished: asyncio.Queue[asyncio.Task[Result]] = asyncio.Queue()
        open_bytes = 0
        self._progress("answering", self._done, self._lines, "lines")
        while True:
            while len(running) < width and open_bytes <= MAX_OPEN_BYTES:
                if (following := refused.popleft() if refused else await anext(unanswered, None)) is None:
                    break
                task = asyncio.create_task(_result(client, *following))
                task.add_done_callback(finished.put_nowait)
                running[task] = *following, width == 1
                open_bytes += len(following[0].data or b"")
            if not running:
                return
            task = await finished.get()
            line, entry, alone = running.pop(task)
            open_bytes -= len(line.data or b"")
            try:
                result = task.result()
            except NinferError:
                await asyncio.gather(*running, return_exceptions=True)
                raise
            if result.error and result.error["code"] == OVERLOADED and not alone:
                refused.append((line, entry))
                width = max(len(running), 1)
            else:
                self._record(output, entry, result)
                width = min(width + 1, widest)

    async def _unanswered(self) -> AsyncIterator[tuple[Line, Entry]]:
        seen = 0
        for line in read_lines(self._source):
            entry = self._index.by_number(line.number)
            if entry is None or entry.digest != line.digest:
                break
            if entry.offset is None:
                yield line, entry
            elif seen % SKIPPED_AT_ONCE == 0:
                await asyncio.sleep(0)
            if (seen := seen + 1) == self._lines:
                return
        raise NinferError(f"{self._source} changed while the batch ran; run the same command again to resume")

    def _record(self, output: Output, entry: Entry, result: Result) -> None:
        output.append(entry, result)
        self._done += 1
        if result.error and self._warnings < MAX_WARNINGS:
            self._warnings += 1
            where = f"line {entry.number}: " if result.response else ""
            log.warning("%s%s", where, " ".join(result.error["message"].split()))
        self._progress("answering", self._done, self._lines, "lines")

    @contextmanager
    def _timed(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._seconds += time.perf_counter() - began


def _run_until_interrupted(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, None]) -> None:
    """Every Ctrl-C cancels the work. `asyncio.run` would raise a second one inside whichever task was running."""
    task = loop.create_task(work)
    on_main = threading.current_thread() is threading.main_thread()
    if on_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        loop.add_signal_handler(signal.SIGINT, task.cancel)
    try:
        loop.run_until_complete(task)
    except asyncio.CancelledError:
        log.info("the same command resumes the batch")
        raise KeyboardInterrupt from None


async def _result(client: Client, line: Line, entry: Entry) -> Result:
    try:
        if entry.repeats is not None:  # Its result has no custom_id, so that it hides nothing in a table by that.
            raise BadLineError("duplicate_custom_id", line.number, f"has the custom_id of line {entry.repeats}")
        request = line.request()
    except BadLineError as problem:
        return Result.of_bad_line(problem)
    return await client.post(request)


@contextmanager
def open_batch(source: Path, target: Path, progress: Progress) -> Iterator[Batch]:
    """Check the input, and hold the output's lock."""
    for path in (source, target):
        if str(path) == "-" or (path.exists() and not path.is_file()):
            raise NinferError(f"{path} is not a regular file; a batch reads both of its files more than once")
    if not source.exists():
        raise NinferError(f"there is no file {source}; give the requests first, and then the output")
    if target.exists() and os.path.samefile(source, target):
        raise NinferError(f"the output {target} is the input itself; name another output file")
    with locked(target) as descriptor, temporary_index() as index:
        batch = Batch(source, target, index, descriptor, progress)
        batch.check_input()
        yield batch
