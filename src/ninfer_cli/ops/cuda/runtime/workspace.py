"""Device memory that is planned before it exists, and the launches that use it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.artifact.quant.formats import round_up
from ninfer_cli.gpu.device import NULL, Argument, Bytes, Device, Gemm, Grid, Kernel, Pointer, host_buffer
from ninfer_cli.ops.backend import MemoryPlan, Residency
from ninfer_cli.ops.config import BackendConfig
from ninfer_cli.ops.cuda.runtime.scratch import Scratch
from ninfer_cli.ops.stale_bytes import Region

ALIGNMENT = 256
WARP = 32
VECTOR = 8
"""The bf16 values in one 16-byte access."""
BF16_BYTES = 2
FP32_BYTES = 4


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


@dataclass(eq=False)
class Buffer:
    """Device memory whose pointer is null until the workspace is allocated."""

    size: int
    pointer: Pointer = NULL
    residency: Residency = Residency.DEVICE
    mapped: bool = False
    """Whether `pointer` is to pinned host memory."""


@dataclass(frozen=True)
class Rows:
    """Activations of [tokens, width] in bf16."""

    pointer: Pointer
    tokens: int
    width: int
    stride: int
    swizzled: Pointer | None = None
    """A copy for `gemm/wgmma.cu`. Only what a SwiGLU returns may have one."""

    def with_swizzled(self, swizzled: Pointer | None) -> "Rows":
        return Rows(self.pointer, self.tokens, self.width, self.stride, swizzled)  # Far quicker than `replace`.


class Workspace:
    """Passes first make a *dry run*, with null pointers and no launches, which shows how large each scratch buffer
    must be and which kernels are needed. So sizes are stated once, where a buffer is used.
    """

    def __init__(self, device: Device, config: BackendConfig) -> None:
        self.device = device
        self.card = device.card
        self.config = config
        self.kernels: dict[Kernel, None] = {}
        """The kernels that dry runs have met, in order."""
        self.in_dry_run = False
        self.gemms = 0
        """How many cuBLAS calls have been asked for."""
        self._allow_pdl = True
        self._weights: list[Buffer] = []
        self._caches: list[Buffer] = []
        self._constants: list[tuple[Buffer, Bytes]] = []
        self.state_buffers: list[Buffer] = []
        self.page_buffers: list[Buffer] = []
        self.state_regions: list[Region] = []
        self.page_regions: list[Region] = []
        """The two lists of regions describe those buffers' contents for one slot and for one page."""
        self._scratch: dict[tuple[Scratch, int], Buffer] = {}

    def weights(self, size: int, residency: Residency = Residency.DEVICE) -> Buffer:
        """Declare a matrix. `allocate` passes over those on the host: whatever uploads them gives them an address."""
        self._weights.append(Buffer(round_up(size, ALIGNMENT), residency=residency))
        return self._weights[-1]

    def cache(self) -> Buffer:
        """Declare device memory for copies of weights that live on the host. Its size may change until `allocate`."""
        self._caches.append(Buffer(0))
        return self._caches[-1]

    def constant(self, values: NDArray[np.float32] | NDArray[np.int32]) -> Buffer:
        data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        self._constants.append((Buffer(round_up(data.size, ALIGNMENT)), data))
        return self._constants[-1][0]

    def state(self, region: Region) -> Buffer:
        self.state_regions.append(region)
        self.state_buffers.append(Buffer(region.size * self.config.slots))
        return self.state_buffers[-1]

    def pages(self, region: Region) -> Buffer:
        """Declare a part of every KV page. The buffer's `size` is that of one page."""
        self.page_regions.append(region)
        self.page_buffers.append(Buffer(region.size))
        return self.page_buffers[-1]

    def scratch(self, name: Scratch, size: int, index: int = 0) -> Pointer:
        """At least `size` bytes of a scratch buffer. `index` tells apart those of which each layer has its own."""
        if self.in_dry_run:
            buffer = self._scratch.setdefault((name, index), Buffer(0))
            buffer.size = max(buffer.size, round_up(size, ALIGNMENT))
        elif size > (buffer := self._scratch[name, index]).size:
            raise AssertionError(f"no dry run asked for {size} bytes of {name}")
        return buffer.pointer

    def scratch_size(self, name: Scratch) -> int:
        return self._scratch[name, 0].size

    def rows(self, name: Scratch, tokens: int, width: int) -> Rows:
        return Rows(self.scratch(name, tokens * width * BF16_BYTES), tokens, width, width)

    @contextmanager
    def dry_run(self) -> Iterator[None]:
        self.in_dry_run = True
        try:
            yield
        finally:
            self.in_dry_run = False

    def launch(self, kernel: Kernel, grid: Grid, *arguments: Argument, pdl: bool = True) -> None:
        pdl, self._allow_pdl = pdl and self._allow_pdl, True
        if self.in_dry_run:
            self.kernels[kernel] = None
        else:
            self.device.launch(kernel, grid, arguments, pdl)

    def forbid_pdl(self) -> None:
        """Launch the next kernel without PDL, because it follows a copy."""
        self._allow_pdl = False

    def fork(self, record: Callable[[], object]) -> Callable[[], None]:
        """See `Device.fork`. The launches of `record` must not have PDL."""
        allow_pdl = self._allow_pdl
        if self.in_dry_run:
            record()
        join = (lambda: None) if self.in_dry_run else self.device.fork(record)
        self._allow_pdl = allow_pdl
        return join

    def gemm(self, gemm: Gemm) -> None:
        self.gemms += 1
        if not self.in_dry_run:
            self.device.gemm(gemm)

    @property
    def kernels_by_need(self) -> list[Kernel]:
        """The kernels that serve passes of any size, then the GEMMs from decoding's up, as a start first needs them."""
        return sorted(self.kernels, key=lambda kernel: int(dict(kernel.parameters).get("TILE_M", 0)))

    @property
    def memory(self) -> MemoryPlan:
        return MemoryPlan(
            weights=self.matrix_memory.size + self.constant_memory.size + _total(self._caches),
            state=self.state_bytes,
            scratch=_total(list(self._scratch.values())),
            page=self.page_bytes,
            free=self.device.free_bytes(),
            host=_total(self.matrices(Residency.HOST)),
        )

    @property
    def matrix_memory(self) -> Buffer:
        return joined(self.matrices(Residency.DEVICE))

    @property
    def constant_memory(self) -> Buffer:
        return joined([buffer for buffer, _ in self._constants])

    @property
    def state_bytes(self) -> int:
        return _total(self.state_buffers)

    @property
    def page_bytes(self) -> int:
        return _total(self.page_buffers)

    def allocate(self, pages: int) -> None:
        """Buffers of one kind share an allocation, since the driver rounds each one up to megabytes."""
        self._allocate_together(self.matrices(Residency.DEVICE))
        self._allocate_together([buffer for buffer in self._caches if buffer.size])
        self._allocate_together(self.state_buffers)
        for buffer in self.page_buffers:
            buffer.pointer = self._take(buffer.size * pages)
        for buffer in self._scratch.values():
            buffer.pointer = self._take(buffer.size)
            self.device.clear(buffer.pointer, buffer.size)
        self._upload_constants()

    def clear_states(self) -> None:
        """Zero all recurrent state, for passes that start in the middle of a sequence which never ran."""
        for buffer in self.state_buffers:
            self.device.clear(buffer.pointer, buffer.size)

    def matrices(self, residency: Residency) -> list[Buffer]:
        return [buffer for buffer in self._weights if buffer.residency is residency]

    def _take(self, size: int) -> Pointer:
        return self.device.allocate(size)

    def _allocate_together(self, buffers: list[Buffer]) -> None:
        pointer = self._take(_total(buffers)) if buffers else NULL
        for buffer in buffers:
            buffer.pointer = pointer
            pointer += buffer.size

    def _upload_constants(self) -> None:
        buffers = [buffer for buffer, _ in self._constants]
        if not buffers:
            return
        self._allocate_together(buffers)
        packed = host_buffer(self.device, _total(buffers))
        for buffer, data in self._constants:
            packed[buffer.pointer - buffers[0].pointer :][: data.size] = data
        self.device.upload(buffers[0].pointer, packed)
        self.device.mark()()


def _total(buffers: list[Buffer]) -> int:
    return sum(buffer.size for buffer in buffers)


def joined(buffers: list[Buffer]) -> Buffer:
    """Return one buffer that covers these, which are allocated together."""
    return Buffer(_total(buffers), buffers[0].pointer if buffers else NULL)
