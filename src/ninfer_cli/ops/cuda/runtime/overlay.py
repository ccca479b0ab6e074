"""A workspace that can live on top of another's weights, for work that runs between that one's passes."""

from collections.abc import Iterator
from contextlib import contextmanager

from ninfer_cli.gpu.device import Bytes, Pointer, host_buffer
from ninfer_cli.ops.config import BackendConfig
from ninfer_cli.ops.cuda.runtime.scratch import Scratch
from ninfer_cli.ops.cuda.runtime.workspace import Buffer, Workspace


class Overlay(Workspace):
    """If it borrows, host memory holds its own weights, and a copy of those that it covers. Its scratch then
    starts with arbitrary bytes, and only as much of it as was asked for is put back.
    """

    def __init__(self, lender: Workspace, config: BackendConfig) -> None:
        super().__init__(lender.device, config)
        self._lender = lender
        self._borrows = False
        self._taken = 0
        self._covered: Bytes
        self._own: list[tuple[Pointer, Bytes]] = []
        self._used: dict[Pointer, int] = {}

    def settle(self, borrow: bool) -> int:
        """After the rehearsals: borrow if that is wished and the lender is large enough. Returns the bytes it keeps."""
        size = self.weight_bytes + self.scratch_bytes
        self._borrows = borrow and size <= self._lender.matrix_memory.size
        return 0 if self._borrows else size

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Allocate, for the body to load the weights. The lender's must be there already."""
        if not self._borrows:
            self.allocate(0)
            yield
            return
        first = self._lender.matrix_memory.pointer
        self._covered = self._copy_of(Buffer(self.weight_bytes + self.scratch_bytes, first))
        self.allocate(0)
        yield
        self._own = [(run.pointer, self._copy_of(run)) for run in (self.matrix_memory, self.constant_memory)]
        self.device.upload(first, self._covered)

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """The lender must queue nothing meanwhile."""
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
