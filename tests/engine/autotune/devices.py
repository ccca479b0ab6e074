"""Devices whose launches take made-up times, on a clock of their own."""

from math import inf

import numpy as np

from ninfer_cli.gpu.device import Kernel, Pointer
from tests.emulator import EmulatedDevice

LIBRARY = Kernel.of("library", 0)
"""Stands for a product by cuBLAS."""
LAUNCH_SECONDS = 1e-3
"""Long enough for one pass to make a sample."""


class Workshop:
    """Opens devices that share a clock, which each launch moves on by `cost(kernel, grid)`."""

    def __init__(self, kind, card, cost=lambda kernel, grid: LAUNCH_SECONDS):
        self.kind = kind
        self.card = card
        self.cost = cost
        self.now = 0.0
        self.devices = []

    def clock(self):
        return self.now

    def open(self, index=0):
        self.devices.append(self.kind(self))
        return self.devices[-1]

    @property
    def held_bytes(self):
        return sum(device.held_bytes for device in self.devices)


class TimedEmulator(EmulatedDevice):
    def __init__(self, workshop):
        super().__init__(workshop.card)
        self._workshop = workshop

    @property
    def held_bytes(self):
        return self._capacity - self.free_bytes()

    def launch(self, kernel, grid, arguments, pdl=True):
        def take_time():
            self._workshop.now += self._workshop.cost(kernel, grid)

        super().launch(kernel, grid, arguments, pdl)
        self._queue(take_time)


class Timestamp:
    seconds: float


class IdleDevice:
    """Computes nothing, and its memory reads as zeros. It is as strict as a GPU about what a capture may hold."""

    memory = 16 << 30

    def __init__(self, workshop):
        self.card = workshop.card
        self.held_bytes = self.max_bytes = 0
        self.loaded = set()
        self._workshop = workshop
        self._captured = None

    def free_bytes(self):
        return self.memory - self._workshop.held_bytes

    def allocate(self, size):
        assert self._captured is None
        self.held_bytes += size
        self.max_bytes = max(self.max_bytes, self.held_bytes)
        return Pointer(self.held_bytes - size + 256)

    def pinned(self, size):
        return np.zeros(size, np.uint8)

    def map_weights(self, sizes, progress):
        return [Pointer(1 << 50)] * len(sizes)

    def fork(self, record):
        record()
        return lambda: None

    def upload(self, target, source):
        assert self._captured is None or source.ctypes.data == 1 << 50, "only weights are uploaded in a graph"

    def download(self, target, source):
        target.fill(0)

    def clear(self, target, size):
        assert self._captured is None

    def load(self, kernels, progress, seconds=inf):
        assert self._captured is None
        self.loaded.update(kernels)

    def launch(self, kernel, grid, arguments, pdl=True):
        assert kernel in self.loaded
        assert min(grid) > 0
        assert {type(argument) for argument in arguments} <= {int, float, Pointer}
        if self._captured is None:
            self._run([(kernel, grid)])
        else:
            self._captured.append((kernel, grid))

    def gemm(self, gemm):
        assert self._captured is None
        self._run([(LIBRARY, (1, 1, 1))])

    def capture(self, record):
        launches = self._captured = []
        try:
            record()
        finally:
            self._captured = None
        return lambda: self._run(launches)

    def mark(self):
        assert self._captured is None
        return lambda: None

    def timestamp(self):
        stamp = Timestamp()
        if self._captured is None:
            self._run([(stamp, None)])
        else:
            self._captured.append((stamp, None))
        return stamp

    def seconds_between(self, start, end):
        return end.seconds - start.seconds

    def close(self):
        self.held_bytes = 0

    def _run(self, launches):
        for kernel, grid in launches:
            if isinstance(kernel, Timestamp):
                kernel.seconds = self._workshop.now
            else:
                self._workshop.now += self._workshop.cost(kernel, grid)
