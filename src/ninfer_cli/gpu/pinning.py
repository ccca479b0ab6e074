"""Pins gigabytes of host memory for weights and the host cache, quickly."""

import mmap
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np

from ninfer_cli.base.memory import HOST_HEADROOM, free_host_bytes
from ninfer_cli.base.progress import Progress
from ninfer_cli.gpu.device import PinError

THREADS = 8
PORTABLE_AND_MAPPED = 3
"""The flags of `cudaHostAlloc`, and of `cudaHostRegister`, for memory that every GPU's kernels can address."""


class RegisteredMemory:
    """Memory of the process's own, in huge pages if there are any, that is pinned until this is dropped.

    The driver's own allocations clear their pages on one core, which is several times slower than threads do it here.
    """

    def __init__(self, runtime: Any, size: int, threads: int = 1) -> None:
        self._runtime, self.ptr = runtime, 0
        mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        with suppress(OSError):  # A kernel may lack transparent huge pages.
            mapping.madvise(mmap.MADV_DONTFORK)
            mapping.madvise(mmap.MADV_HUGEPAGE)
        self._bytes = np.frombuffer(mapping, np.uint8)
        with ThreadPoolExecutor(threads, "clear") as pool:
            list(pool.map(lambda pages: pages.fill(0), np.array_split(self._bytes[:: mmap.PAGESIZE], threads)))
        runtime.hostRegister(self._bytes.ctypes.data, size, PORTABLE_AND_MAPPED)
        self.ptr = self._bytes.ctypes.data

    def __del__(self) -> None:
        if self.ptr:
            with suppress(self._runtime.CUDARuntimeError):  # A lost GPU frees nothing.
                self._runtime.hostUnregister(self.ptr)


def pin_all(cuda: Any, index: int, sizes: Sequence[int], register: bool, progress: Progress) -> list[Any]:
    """Return a piece of each size, which has a `ptr` and is freed when dropped, or raise `PinError` and hold none.

    `cuda` is `cupy.cuda`. Without `register`, the driver allocates the memory.
    """
    stopped = threading.Event()

    def pin(size: int) -> Any:
        if free_host_bytes() - size < HOST_HEADROOM:  # Another process, such as a replica, may be pinning too.
            stopped.set()
        if stopped.is_set():
            return None
        try:
            cuda.runtime.setDevice(index)
            return RegisteredMemory(cuda.runtime, size) if register else cuda.PinnedMemory(size, PORTABLE_AND_MAPPED)
        except (cuda.runtime.CUDARuntimeError, OSError):
            stopped.set()
            return None

    pieces, granted = [], 0
    with ThreadPoolExecutor(THREADS if register else 1, "pin") as pool:
        for size, piece in zip(sizes, pool.map(pin, sizes), strict=True):
            if piece is not None:
                pieces.append(piece)
                granted += size
                progress("Pinning host memory", granted, sum(sizes), "B")
    if stopped.is_set():
        piece = pieces = []  # The traceback keeps this frame, which must not keep the memory.
        raise PinError(granted)
    return pieces
