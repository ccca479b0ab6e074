"""Moves KV pages and recurrent states, on the device and to and from the host, with `kernels/memory/copy.cu`.

A page has a piece in each attention layer's buffer, and a state one in each DeltaNet buffer. On the host, pages are
whole. A copy is a list of runs, each of which lies within one piece on both sides.

Kernels cannot reach pageable memory. If the host's pages could not be pinned, the driver copies their runs instead.
"""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.gpu.device import NULL, Bytes, Kernel, Pointer, host_bytes
from ninfer_cli.ops.cuda.runtime.staging import LIST_BYTES, PinnedStaging
from ninfer_cli.ops.cuda.runtime.workspace import Workspace, ceil_div

COPY_KERNEL = Kernel.of("memory/copy", 256)
BLOCK_BYTES = 64 << 10
"""One thread block copies about this many bytes."""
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
        """Return the addresses of these offsets into the pieces, taken end to end."""
        ends = self.ends
        piece = np.searchsorted(ends, offsets, side="right")
        return self.addresses[piece] + self.sizes[piece] - (ends[piece] - offsets)


class PageCopier:
    def __init__(self, workspace: Workspace, staging: PinnedStaging, pages: int, host_pages: int) -> None:
        """The workspace must be allocated."""
        self._workspace = workspace
        self._staging = staging
        self._pages = pages
        size = host_pages * workspace.page_bytes
        mapped = workspace.device.mapped(size) if size else NULL
        self._pageable = np.empty(size if mapped is None else 0, np.uint8)
        self._host = self._pageable.ctypes.data if mapped is None else mapped

    def copy_pages(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self._copy(self._of_pages(sources), self._of_pages(targets))

    def save_state(self, slot: int, pages: Sequence[int]) -> None:
        self._copy(self._of_slot(slot), self._of_pages(pages))

    def load_state(self, slot: int, pages: Sequence[int]) -> None:
        self._copy(self._of_pages(pages), self._of_slot(slot))

    def host_page(self, page: int) -> Bytes:
        size = self._workspace.page_bytes
        return host_bytes(self._host + (page - self._pages) * size, size)

    def _of_pages(self, pages: Sequence[int]) -> _Pieces:
        buffers, numbers = self._workspace.page_buffers, np.array(pages, np.int64)[:, None]
        sizes = np.array([buffer.size for buffer in buffers], np.int64)
        on_device = np.array([buffer.pointer for buffer in buffers], np.int64) + numbers * sizes
        on_host = int(self._host) + (numbers - self._pages) * sizes.sum() + np.cumsum(sizes) - sizes
        return _Pieces(np.where(numbers < self._pages, on_device, on_host).reshape(-1), np.tile(sizes, len(pages)))

    def _of_slot(self, slot: int) -> _Pieces:
        buffers = self._workspace.state_buffers
        sizes = np.array([buffer.size // self._workspace.config.slots for buffer in buffers], np.int64)
        return _Pieces(np.array([buffer.pointer for buffer in buffers], np.int64) + slot * sizes, sizes)

    def _copy(self, source: _Pieces, target: _Pieces) -> None:
        """Copy bytes in order, until either side ends."""
        cuts = np.union1d(np.append(source.ends, 0), target.ends)
        cuts = cuts[cuts <= min(source.sizes.sum(), target.sizes.sum())]
        runs = np.stack([source.locate(cuts[:-1]), target.locate(cuts[:-1]), np.diff(cuts)], axis=1)
        pageable = (runs[:, :2] >= self._host) & (runs[:, :2] < self._host + self._pageable.size)
        by_driver = pageable.any(axis=1)
        self._launch(runs[~by_driver])
        if by_driver.any():
            self._transfer(runs[by_driver], pageable[by_driver])

    def _launch(self, runs: Numbers) -> None:
        for first in range(0, len(runs), LAUNCH_RUNS):
            part = runs[first : first + LAUNCH_RUNS]
            grid = (len(part), ceil_div(int(part[:, -1].max()), BLOCK_BYTES), 1)
            self._workspace.launch(COPY_KERNEL, grid, self._staging.send_list(part), pdl=False)

    def _transfer(self, runs: Numbers, pageable: NDArray[np.bool_]) -> None:
        """Copy runs that have an end in pageable memory, and wait, so that the next such copy can read it at once."""
        device = self._workspace.device
        for (source, target, size), (from_host, to_host) in zip(runs.tolist(), pageable.tolist(), strict=True):
            if from_host and to_host:
                ctypes.memmove(target, source, size)
            elif from_host:
                device.upload(Pointer(target), host_bytes(source, size))
            else:
                device.download(host_bytes(target, size), Pointer(source))
        device.mark()()
