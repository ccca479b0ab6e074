"""A workspace that can borrow the memory of another's weights, for work that runs between that one's passes."""

from collections.abc import Iterator
from contextlib import contextmanager

from ninfer_cli.gpu.device import Bytes, Pointer, host_buffer
from ninfer_cli.ops.backend import MemoryPlan, Residency
from ninfer_cli.ops.config import BackendConfig
from ninfer_cli.ops.cuda.runtime.scratch import Scratch
from ninfer_cli.ops.cuda.runtime.workspace import Buffer, Workspace, joined


class Overlay(Workspace):
    """An overlay borrows if its weights are declared on the host, which then also keeps a copy of those it covers.
    Its scratch then starts with arbitrary bytes, and only the part of it that was asked for is restored.
    """

    def __init__(self, lender: Workspace, config: BackendConfig) -> None:
        super().__init__(lender.device, config)
        self._lender = lender
        self._borrows = False
        self._size = self._taken = 0
        self._covered: Bytes
        self._own: list[tuple[Pointer, Bytes]] = []
        self._used: dict[Pointer, int] = {}

    def plan(self) -> MemoryPlan:
        """Call after the dry runs. If the lender's weights are too small to cover, all moves to the device."""
        own = self.memory
        self._size = own.host + own.weights + own.scratch
        self._borrows = own.host > 0 and self._size <= self._lender.matrix_memory.size
        if self._borrows:
            return MemoryPlan(host=own.host + own.weights + self._size)
        for buffer in self._weights:
            buffer.residency = Residency.DEVICE
        return MemoryPlan(weights=self._size)

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Allocate, so that the body can load the weights. The lender's weights must be loaded already."""
        if not self._borrows:
            self.allocate(0)
            yield
            return
        first, matrices = self._lender.matrix_memory.pointer, self.matrices(Residency.HOST)
        self._covered = self._copy_of(Buffer(self._size, first))
        self._allocate_together(matrices)
        self.allocate(0)
        yield
        self._own = [(run.pointer, self._copy_of(run)) for run in (joined(matrices), self.constant_memory)]
        self.device.upload(first, self._covered)

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Upload the weights for the body, and then restore the lender's. The lender must queue nothing meanwhile."""
        try:
            for pointer, data in self._own:
                self.device.upload(pointer, data)
            yield
        finally:
            if self._borrows:
                for pointer, size in (*self._used.items(), *((pointer, data.size) for pointer, data in self._own)):
                    self.device.upload(pointer, self._covered[pointer - self._lender.matrix_memory.pointer :][:size])
            self._used.clear()

    def scratch(self, name: Scratch, size: int, index: int = 0) -> Pointer:
        pointer = super().scratch(name, size, index)
        if not self.in_dry_run:
            self._used[pointer] = max(size, self._used.get(pointer, 0))
        return pointer

    def _take(self, size: int) -> Pointer:
        if not self._borrows:
            return super()._take(size)
        self._taken += size
        return self._lender.matrix_memory.pointer + (self._taken - size)

    def _copy_of(self, buffer: Buffer) -> Bytes:
        copy = host_buffer(self.device, buffer.size)
        self.device.download(copy, buffer.pointer)
        self.device.mark()()
        return copy
