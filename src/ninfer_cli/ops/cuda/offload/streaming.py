"""Streams the layers' matrices that do not fit the GPU: every pass copies them in while earlier ones are multiplied."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

from ninfer_cli.gpu.device import host_bytes
from ninfer_cli.ops.backend import Residency
from ninfer_cli.ops.cuda.offload.lookahead import BUFFERS, Lookahead, time_copy
from ninfer_cli.ops.cuda.runtime.workspace import Buffer, Workspace
from ninfer_cli.ops.cuda.weights.layout import Matrix

RESIDENT = nullcontext()


class MatrixStreamer:
    """Dry runs show which matrices a pass multiplies. One that is also used elsewhere, or twice, is never streamed."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._lookahead = Lookahead(workspace)
        self._buffers = [workspace.cache() for _ in range(BUFFERS)]
        self._in_pass = False
        self._order: dict[Matrix, None] = {}
        self._kept: set[Matrix] = set()
        self._streamed: dict[Matrix, Buffer] = {}
        """The streamed matrices in the order of their use, each with its host memory."""
        self._copies: list[Callable[[], None]] = []

    @property
    def movable_bytes(self) -> int:
        return sum(matrix.buffer.size for matrix in self._movable())

    @property
    def streamed_bytes(self) -> int:
        return sum(host.size for host in self._streamed.values())

    def place(self, share: float) -> None:
        """Stream this share of the bytes, spread evenly, so that resident matrices are multiplied during the copies."""
        owed, chosen = 0.0, []
        for matrix in reversed(self._movable()):
            owed += share * matrix.buffer.size
            matrix.buffer.residency = Residency.HOST if owed > 0 else Residency.DEVICE
            if owed > 0:
                owed -= matrix.buffer.size
                chosen.append(matrix)
        self._streamed = {matrix: matrix.buffer for matrix in reversed(chosen)}
        sizes = [host.size for host in self._streamed.values()]
        for turn, buffer in enumerate(self._buffers):
            buffer.size = max(sizes[turn::BUFFERS], default=0)

    def start(self) -> None:
        """Once the weights are loaded, point each streamed matrix at the buffer that it will be copied to."""
        for turn, (matrix, host) in enumerate(self._streamed.items()):
            matrix.buffer = Buffer(host.size, self._buffers[turn % BUFFERS].pointer)
            source = host_bytes(host.pointer, host.size)
            self._copies.append(partial(self._workspace.device.upload, matrix.buffer.pointer, source))

    def copy_seconds(self) -> float:
        """Measure the link on the largest matrix, and return the time of all of a pass's copies at that rate."""
        if not self._copies:
            return 0.0
        sizes = [host.size for host in self._streamed.values()]
        return time_copy(self._workspace.device, self._copies[sizes.index(max(sizes))]) * sum(sizes) / max(sizes)

    @contextmanager
    def forward(self) -> Iterator[None]:
        """The body launches the stage's layers."""
        if self._workspace.in_dry_run:
            self._order.clear()
        self._in_pass = True
        try:
            with self._lookahead.copying(self._copies):
                yield
        finally:
            self._in_pass = False

    def reading(self, matrix: Matrix) -> AbstractContextManager[None]:
        """The body multiplies by the matrix."""
        if self._workspace.in_dry_run:
            if self._in_pass and matrix not in self._order:
                self._order[matrix] = None
            else:
                self._kept.add(matrix)
        return self._lookahead.reading() if matrix in self._streamed else RESIDENT

    def keep(self, matrix: Matrix) -> None:
        """Note a use of the matrix that does not go through `reading`."""
        self._kept.add(matrix)

    def _movable(self) -> list[Matrix]:
        return [matrix for matrix in self._order if matrix not in self._kept]
