"""Double buffering: copies from the host run on a second stream, ahead of the kernels that read them."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from time import perf_counter

from ninfer_cli.gpu.device import Device
from ninfer_cli.ops.cuda.runtime.workspace import Workspace

BUFFERS = 2


class Lookahead:
    """Copies fill `BUFFERS` buffers in turn. Each has one reader, and starts once its buffer's last reader is done."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._waiting: Iterator[Callable[[], object]] = iter(())
        self._joins: deque[Callable[[], None]] = deque()

    @contextmanager
    def copying(self, copies: Iterable[Callable[[], object]]) -> Iterator[None]:
        """The body launches their readers, in the same order, each within `reading`."""
        self._waiting = iter(copies)
        try:
            for _ in range(BUFFERS):
                self._start_next()
            yield
        finally:
            while self._joins:  # The body was interrupted.
                self._joins.popleft()()

    @contextmanager
    def reading(self) -> Iterator[None]:
        """The body's launches wait for the next copy, and are the last to read it."""
        self._joins.popleft()()
        self._workspace.forbid_pdl()
        yield
        self._start_next()

    def _start_next(self) -> None:
        if copy := next(self._waiting, None):
            self._joins.append(self._workspace.fork(copy))


def time_copy(device: Device, copy: Callable[[], object]) -> float:
    """Return the seconds of the faster of two runs, as an idle link takes a moment to wake."""
    seconds = []
    for _ in range(2):
        device.mark()()
        began = perf_counter()
        copy()
        device.mark()()
        seconds.append(perf_counter() - began)
    return min(seconds)
