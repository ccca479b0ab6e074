"""Devices that show what a backend asks of them."""

from math import inf

import numpy as np

from ninfer_cli.gpu.device import Card, Pointer

H100 = Card("NVIDIA H100 80GB HBM3", 90, 132, 227 << 10, pdl=True)


def card(sm_count, shared_kib, capability=80):
    return Card("Test card", capability, sm_count, shared_kib << 10, pdl=capability >= 90)


class WatchedDevice:
    """Counts what reaches a device. If `lazy`, only the kernels that are launched get compiled."""

    def __init__(self, device, card, lazy):
        self.card = card
        self.gemms = self.captures = self.replays = 0
        self.kernels = set()
        """Those that were launched."""
        self._device = device
        self._lazy = lazy

    @property
    def names(self):
        return {kernel.name for kernel in self.kernels}

    def __getattr__(self, name):
        return getattr(self._device, name)

    def load(self, kernels, progress, seconds=inf):
        if not self._lazy:
            self._device.load(kernels, progress, seconds)

    def launch(self, kernel, grid, arguments, pdl=True):
        self.kernels.add(kernel)
        self._device.launch(kernel, grid, arguments, pdl)

    def gemm(self, gemm):
        self.gemms += 1
        self._device.gemm(gemm)

    def capture(self, record):
        self.captures += 1
        graph = self._device.capture(record)

        def replay():
            self.replays += 1
            graph()

        return replay


class DryDevice:
    """Runs nothing and holds no memory, so it takes a model of any size."""

    def __init__(self, card):
        self.card = card
        self.allocated = 0
        self.loaded = {}
        self.launched = {}
        """Each kernel, with the greatest extent that each axis of its grid has had."""

    def free_bytes(self):
        return (1 << 40) - self.allocated

    def allocate(self, size):
        self.allocated += size
        return Pointer(self.allocated - size + (1 << 40))

    def pinned(self, size):
        return np.zeros(size, np.uint8)

    def mapped(self, size):
        return Pointer(1 << 50)

    def map_weights(self, sizes, progress):
        return [Pointer(1 << 50)] * len(sizes)

    def fork(self, record):
        record()
        return self._ignore

    def load(self, kernels, progress, seconds=inf):
        self.loaded |= dict.fromkeys(kernels)

    def launch(self, kernel, grid, arguments, pdl=True):
        assert min(grid) >= 1, f"{kernel} has the empty grid {grid}"
        self.launched[kernel] = tuple(map(max, grid, self.launched.get(kernel, grid)))

    def capture(self, record):
        record()
        return self._ignore

    def mark(self):
        return self._ignore

    def _ignore(self, *arguments):
        pass

    upload = download = clear = follow = gemm = close = _ignore
