"""The `Device` protocol on the host."""

import os
import re
import threading
import zlib
from collections import Counter, deque
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from math import inf
from pathlib import Path

import numpy as np

from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.progress import Progress, silent
from ninfer_cli.gpu.compile.nvrtc import primitives_folder
from ninfer_cli.gpu.device import KERNEL_FOLDER, Argument, Bytes, Card, Gemm, Grid, Kernel, Pointer
from tests.emulator.errors import EmulatorError
from tests.emulator.gemm import multiply
from tests.emulator.memory import ALIGNMENT, POISON, Memory, round_up
from tests.emulator.program import Program, load_program, runtime

DEFAULT_CARD = Card("Emulated GPU", capability=80, sm_count=4, block_shared_bytes=99 << 10)
MAX_THREADS = 1024
MAX_GRID = ((1 << 31) - 1, 65535, 65535)


class EmulatedDevice:
    """Runs work as it is queued, but shows the host a transfer's outcome only once it has waited for a mark.

    `sources` is a folder of kernels that is searched before the package's own. A fork runs at once, which shows a
    copy over data that is still to be read, or with `late_forks` only when it is joined, which shows a missing join.
    """

    def __init__(self, card: Card | None = None, memory: int = 256 << 20, sources: Path | None = None) -> None:
        self.card = card or DEFAULT_CARD
        self.late_forks = False
        self.unjoined = 0
        self.launches = 0
        """Kernels that have run, those in replays included."""
        self.replays = 0
        own_folders = (KERNEL_FOLDER, primitives_folder(self.card.tier))
        self._folders = own_folders if sources is None else (sources, *own_folders)
        self._capacity = memory
        self._allocations: list[int] = []
        self._memory = Memory()
        self._shared_by_size: dict[int, Pointer] = {}
        self._programs: dict[Kernel, Program] = {}
        self._runs: Counter[Kernel] = Counter()
        self._recording: list[Callable[[], None]] | None = None
        self._unfinished_transfers: deque[Callable[[], None]] = deque()
        self._finished_transfers = 0
        self._finishing = threading.Lock()

    def free_bytes(self) -> int:
        return self._capacity - sum(self._allocations)

    def allocate(self, size: int) -> Pointer:
        self._refuse_in_capture("allocate")
        taken = round_up(size, ALIGNMENT)
        if taken > self.free_bytes():
            raise NinferError(f"out of GPU memory: {size:,} bytes needed, {self.free_bytes():,} free")
        start = self._memory.add(f"allocation {len(self._allocations)}", size)
        self._allocations.append(taken)
        return start

    def pinned(self, size: int) -> Bytes:
        self._refuse_in_capture("pinned")
        return np.full(size, POISON, np.uint8)

    def mapped(self, size: int) -> Pointer:
        self._refuse_in_capture("mapped")
        return self._memory.add("mapped host memory", size)

    def map_weights(self, sizes: Sequence[int], progress: Progress) -> list[Pointer]:
        return [self.mapped(size) for size in sizes]

    def upload(self, target: Pointer, source: Bytes) -> None:
        _check_host_bytes(source)
        view = self._memory.view(target, source.size)

        def start() -> None:
            view[:] = source.reshape(-1)
            checksum = zlib.crc32(source)

            def finish() -> None:
                if zlib.crc32(source) != checksum:
                    raise EmulatorError("the source of an upload changed before a later mark was reached")

            self._unfinished_transfers.append(finish)

        self._queue(start)

    def download(self, target: Bytes, source: Pointer) -> None:
        _check_host_bytes(target)
        view = self._memory.view(source, target.size)

        def start() -> None:
            data = view.reshape(target.shape).copy()
            target.fill(POISON)
            self._unfinished_transfers.append(lambda: np.copyto(target, data))

        self._queue(start)

    def clear(self, target: Pointer, size: int) -> None:
        view = self._memory.view(target, size)
        self._queue(lambda: view.fill(0))

    def load(self, kernels: Collection[Kernel], progress: Progress, seconds: float = inf) -> None:
        missing = [kernel for kernel in dict.fromkeys(kernels) if kernel not in self._programs]
        if not missing:
            return
        for kernel in missing:
            self._check_limits(kernel)
        progress("Compiling kernels", 0, len(missing), "kernel")
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            pool.submit(runtime)
            programs = pool.map(lambda kernel: load_program(kernel, self._folders), missing)
            for done, (kernel, program) in enumerate(zip(missing, programs, strict=True), 1):
                self._programs[kernel] = program
                progress("Compiling kernels", done, len(missing), "kernel")

    def launch(self, kernel: Kernel, grid: Grid, arguments: Sequence[Argument], pdl: bool = True) -> None:
        if not all(1 <= size <= limit for size, limit in zip(grid, MAX_GRID, strict=True)):
            raise EmulatorError(f"{kernel.name} cannot be launched on a grid of {grid}")
        self.load([kernel], silent)
        packed = self._programs[kernel].pack(arguments)
        self._queue(lambda: self._run(kernel, grid, packed))

    def gemm(self, gemm: Gemm) -> None:
        self._refuse_in_capture("gemm")
        multiply(gemm, self._memory.view)

    def capture(self, record: Callable[[], None]) -> Callable[[], None]:
        self._refuse_in_capture("capture")
        steps: list[Callable[[], None]] = []
        self._recording = steps
        try:
            record()
        finally:
            self._recording = None
        if self.unjoined:
            raise EmulatorError("a graph must join its forks")

        def replay() -> None:
            self.replays += 1
            for step in steps:
                self._queue(step)

        return replay

    def fork(self, record: Callable[[], object]) -> Callable[[], None]:
        self.unjoined += 1
        if not self.late_forks:
            record()

        def join() -> None:
            self.unjoined -= 1
            if self.late_forks:
                record()

        return join

    def mark(self) -> Callable[[], None]:
        self._refuse_in_capture("mark")
        with self._finishing:
            transfers = self._finished_transfers + len(self._unfinished_transfers)

        def wait() -> None:
            with self._finishing:
                while self._finished_transfers < transfers:
                    self._finished_transfers += 1
                    self._unfinished_transfers.popleft()()

        return wait

    def follow(self, mark: Callable[[], None]) -> None:
        self._refuse_in_capture("follow")
        mark()

    def close(self) -> None:
        self._memory = Memory()
        self._allocations.clear()
        self._shared_by_size.clear()
        self._finished_transfers += len(self._unfinished_transfers)
        self._unfinished_transfers.clear()

    def _queue(self, step: Callable[[], None]) -> None:
        if self._recording is None:
            step()
        else:
            self._recording.append(step)

    def _refuse_in_capture(self, action: str) -> None:
        if self._recording is not None:
            raise EmulatorError(f"{action} cannot be called during a capture")

    def _check_limits(self, kernel: Kernel) -> None:
        if not 1 <= kernel.threads <= MAX_THREADS:
            raise EmulatorError(f"{kernel.name} cannot have {kernel.threads} threads in a block")
        if kernel.shared_bytes > (limit := self.card.block_shared_bytes):
            raise EmulatorError(f"{kernel.name} asks for {kernel.shared_bytes} bytes of shared memory of {limit}")

    def _run(self, kernel: Kernel, grid: Grid, arguments: bytes) -> None:
        if kernel.shared_bytes not in self._shared_by_size:
            self._shared_by_size[kernel.shared_bytes] = self._memory.add("shared memory", kernel.shared_bytes)
        backwards = self._runs[kernel] % 2 == 1
        self._runs[kernel] += 1
        self.launches += 1
        mistake = self._programs[kernel].run(grid, arguments, self._shared_by_size[kernel.shared_bytes], backwards)
        if mistake is None and (address := self._memory.find_stray_write()):
            mistake = f"a thread wrote out of bounds, to address {address:#x}"
        if mistake is not None:
            mistake = re.sub(r"\b0x[0-9a-f]+", lambda match: self._memory.describe(int(match[0], 16)), mistake)
            raise EmulatorError(f"{kernel.name}: {mistake}\n{kernel}, grid {grid}")


def _check_host_bytes(array: Bytes) -> None:
    if array.dtype != np.uint8 or not array.flags.c_contiguous:
        raise EmulatorError(f"transfers take contiguous bytes, not {array.dtype} with strides {array.strides}")
