"""Moves KV pages and recurrent states, on the device and to and from the host, with `kernels/copy_runs.cu`.

A page has a piece in each attention layer's buffer, and a state one in each DeltaNet buffer. On the host, pages are
whole. A copy is a list of runs, each of which lies within one piece on both sides.
"""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.gpu.device import NULL, Bytes, Kernel
from ninfer_cli.ops.cuda.mailbox import LIST_BYTES, Mailbox
from ninfer_cli.ops.cuda.workspace import Workspace, ceil_div

KERNEL = Kernel.of("copy_runs", 256)
BLOCK_BYTES = 64 << 10
"""About what one block copies."""
RUN_BYTES = 24
LAUNCH_RUNS = LIST_BYTES // RUN_BYTES

Numbers: TypeAlias = NDArray[np.int64]


class _Pieces(NamedTuple):
    addresses: Numbers
    sizes: Numbers

    @property
    def ends(self) -> Numbers:
        return np.cumsum(self.sizes)

    def locate(self, offsets: Numbers) -> Numbers:
        """The addresses of these bytes of the pieces, taken end to end."""
        ends = self.ends
        piece = np.searchsorted(ends, offsets, side="right")
        return self.addresses[piece] + self.sizes[piece] - (ends[piece] - offsets)


class Copier:
    def __init__(self, workspace: Workspace, mailbox: Mailbox, pages: int, host_pages: int) -> None:
        """The workspace must be allocated."""
        self._workspace = workspace
        self._mailbox = mailbox
        self._pages = pages
        self._host = workspace.device.mapped(host_pages * workspace.page_bytes) if host_pages else NULL

    def copy_pages(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self._copy(self._of_pages(sources), self._of_pages(targets))

    def save_state(self, slot: int, pages: Sequence[int]) -> None:
        self._copy(self._of_slot(slot), self._of_pages(pages))

    def load_state(self, slot: int, pages: Sequence[int]) -> None:
        self._copy(self._of_pages(pages), self._of_slot(slot))

    def host_page(self, page: int) -> Bytes:
        size = self._workspace.page_bytes
        memory = (ctypes.c_uint8 * size).from_address(self._host + (page - self._pages) * size)
        return np.frombuffer(memoryview(memory), np.uint8)

    def _of_pages(self, pages: Sequence[int]) -> _Pieces:
        buffers, numbers = self._workspace.page_buffers, np.array(pages, np.int64)[:, None]
        sizes = np.array([buffer.size for buffer in buffers], np.int64)
        on_device = np.array([buffer.pointer for buffer in buffers], np.int64) + numbers * sizes
        on_host = int(self._host) + (numbers - self._pages) * sizes.sum() + np.cumsum(sizes) - sizes
        return _Pieces(np.where(numbers < self._pages, on_device, on_host).reshape(-1), np.tile(sizes, len(pages)))

    def _of_slot(self, slot: int) -> _Pieces:
        buffers = self._workspace.state_buffers
        sizes = np.array([buffer.size // self._workspace.limits.slots for buffer in buffers], np.int64)
        return _Pieces(np.array([buffer.pointer for buffer in buffers], np.int64) + slot * sizes, sizes)

    def _copy(self, source: _Pieces, target: _Pieces) -> None:
        """As far as both reach."""
        cuts = np.union1d(np.append(source.ends, 0), target.ends)
        cuts = cuts[cuts <= min(source.sizes.sum(), target.sizes.sum())]
        runs = np.stack([source.locate(cuts[:-1]), target.locate(cuts[:-1]), np.diff(cuts)], axis=1)
        for first in range(0, len(runs), LAUNCH_RUNS):
            part = runs[first : first + LAUNCH_RUNS]
            grid = (len(part), ceil_div(int(part[:, -1].max()), BLOCK_BYTES), 1)
            self._workspace.launch(KERNEL, grid, self._mailbox.send_list(part), overlap=False)
