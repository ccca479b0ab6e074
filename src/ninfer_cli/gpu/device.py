"""What launchers need from a GPU. `CudaDevice` is the real one; the tests have an emulated one."""

import ctypes
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from math import inf
from pathlib import Path
from typing import Literal, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.progress import Progress
from ninfer_cli.gpu.compile.format_sources import format_sources
from ninfer_cli.gpu.tiers import TIERS, forced_tier, nearest_tier

KERNEL_FOLDER = Path(__file__).parent.parent / "kernels"

Bytes: TypeAlias = NDArray[np.uint8]
Operands: TypeAlias = Literal["bf16", "fp16", "fp8", "int8"]
OPERAND_BYTES: dict[Operands, int] = {"bf16": 2, "fp16": 2, "fp8": 1, "int8": 1}


@dataclass(frozen=True)
class Card:
    """A GPU's model and limits, by which grids and kernel configs are chosen."""

    name: str
    capability: int
    """The compute capability: 90 for sm_90."""
    sm_count: int
    block_shared_bytes: int
    """The most shared memory that one block may have."""
    pdl: bool = False
    """Whether programmatic dependent launch (PDL) lets a kernel start before the previous one ends."""
    tier: int = 0
    """The key in `TIERS` of the code that the card runs. It defaults to the nearest to `capability`."""
    integrated: bool = False
    """Whether its memory is the host's, as on a DGX Spark."""
    has_desktop: bool = False
    """Whether a desktop runs on the card, and so may take more of its memory at any time."""

    def __post_init__(self) -> None:
        if not self.tier:
            object.__setattr__(self, "tier", nearest_tier(self.capability))

    @property
    def has_bf16(self) -> bool:
        """Whether tensor cores take bf16 and copies to shared memory are asynchronous."""
        return TIERS[self.tier].has_bf16

    def with_forced_tier(self) -> "Card":
        """This card, held to the code and the limits of the tier that NINFER_TIER names, if it names one."""
        tier = forced_tier(self.capability)
        if tier is None:
            return self
        shared_bytes = min(self.block_shared_bytes, TIERS[tier].block_shared_bytes)
        return replace(self, block_shared_bytes=shared_bytes, pdl=self.pdl and TIERS[tier].pdl, tier=tier)


@dataclass(frozen=True)
class Kernel:
    """The kernel in `kernels/<path>.cu`, with its compile-time parameters."""

    path: str
    threads: int
    shared_bytes: int
    parameters: tuple[tuple[str, bool | int | str], ...]
    """Numbers become constants and strings become type aliases."""

    @staticmethod
    @lru_cache(maxsize=None, typed=True)  # True and 1 make different source.
    def of(path: str, threads: int, shared_bytes: int = 0, **parameters: bool | int | str) -> "Kernel":
        """Launchers may call this at every launch, as it is cached."""
        return Kernel(path, threads, shared_bytes, tuple(parameters.items()))

    @property
    def name(self) -> str:
        """The name of its function: `attention_merge` for `attention/merge`."""
        return self.path.replace("/", "_")

    def source(self) -> str:
        """The translation unit. The compiler supplies `primitives.cuh`, which differs by tier."""
        lines = ['#include "common/prelude.cuh"', *format_sources(v for _, v in self.parameters if isinstance(v, str))]
        for name, value in (("THREADS", self.threads), ("SHARED_BYTES", self.shared_bytes), *self.parameters):
            if isinstance(value, str):
                lines.append(f"using {name} = {value};")
            else:
                lines.append(f"constexpr {type(value).__name__} {name} = {str(value).lower()};")
        return "\n".join([*lines, f'#include "{self.path}.cu"', ""])


class Pointer(int):
    """A device address. As a kernel argument it is 64 bits wide, where a plain `int` is 32."""

    def __add__(self, offset: int) -> "Pointer":
        return Pointer(int(self) + offset)


NULL = Pointer(0)
Argument: TypeAlias = Pointer | int | float
Grid: TypeAlias = tuple[int, int, int]


@dataclass(frozen=True)
class Gemm:
    """`y[tokens, rows] (+)= x[tokens, columns] weights[rows, columns]^T`. Strides count elements."""

    tokens: int
    rows: int
    columns: int
    x: Pointer
    x_stride: int
    weights: Pointer
    weights_stride: int
    y: Pointer
    y_stride: int
    y_is_fp32: bool
    """If this is false, `y` is bf16."""
    accumulate: bool
    operands: Operands = "bf16"
    """fp16 operands need an fp32 result. int8 operands give an int32 result, and cannot accumulate."""
    x_scales: Pointer = NULL
    weights_scales: Pointer = NULL
    """The scales are fp32, one for each token and each row. Only fp8 on sm_90 may have them."""


class PinError(NinferError):
    """The driver refused to pin host memory, or the host ran short, after `granted` bytes."""

    def __init__(self, granted: int) -> None:
        super().__init__(f"only {granted:,} bytes of host memory could be pinned")
        self.granted = granted


class Device(Protocol):
    """One GPU and a stream on it. All but a `fork` is queued in order, and only `mark` lets the host wait."""

    @property
    def card(self) -> Card: ...

    def free_bytes(self) -> int: ...

    def allocate(self, size: int) -> Pointer:
        """Allocate uninitialised memory, aligned to 256 bytes, that lasts until `close`."""

    def pinned(self, size: int) -> Bytes | None:
        """Allocate pinned host memory for asynchronous copies, or return None if it cannot be pinned."""

    def mapped(self, size: int) -> Pointer | None:
        """Allocate pinned host memory that kernels can address, or return None if it cannot be pinned."""

    def map_weights(self, sizes: Sequence[int], progress: Progress) -> list[Pointer]:
        """Allocate pinned host memory that any device's kernels can address: all of it, or none and `PinError`."""

    def upload(self, target: Pointer, source: Bytes) -> None:
        """Queue a copy to the GPU. `source` must stay unchanged until a later mark is reached."""

    def download(self, target: Bytes, source: Pointer) -> None:
        """Queue a copy to the host. `target` is filled once a later mark is reached."""

    def clear(self, target: Pointer, size: int) -> None: ...

    def load(self, kernels: Collection[Kernel], progress: Progress, seconds: float = inf) -> None:
        """Load the kernels that are not loaded yet, compiling those that are not in the cache.

        Those that are not ready within `seconds` go on compiling in the background, and a launch waits for its own.
        """

    def launch(self, kernel: Kernel, grid: Grid, arguments: Sequence[Argument], pdl: bool = True) -> None:
        """Queue a kernel, loading it if need be. With `pdl` it may start before the previous kernel ends."""

    def gemm(self, gemm: Gemm) -> None:
        """Queue a cuBLAS GEMM. It cannot be captured in a graph."""

    def capture(self, record: Callable[[], object]) -> Callable[[], None]:
        """Capture the launches of `record` in a CUDA graph. Calling the result replays it."""

    def fork(self, record: Callable[[], object]) -> Callable[[], None]:
        """Queue the work of `record` on a second stream, to start once all that is queued so far has ended.

        Calling the result joins it: later work waits for it. A graph must join its own forks.
        """

    def mark(self) -> Callable[[], None]:
        """Record a CUDA event. Calling the result waits for everything queued so far."""

    def timestamp(self) -> object:
        """Record the GPU's time when all that is queued so far has ended. A graph's replays record it again."""

    def seconds_between(self, start: object, end: object) -> float:
        """Compare two timestamps, once a later mark is reached."""

    def follow(self, mark: Callable[[], None]) -> None:
        """Make the stream wait for another device's mark. The host does not wait."""

    def close(self) -> None: ...


def host_buffer(device: Device, size: int) -> Bytes:
    """Allocate host memory for `upload` and `download`: pinned if it can be, and otherwise pageable.

    A copy with pageable memory may make the host wait for queued work. Kernels and graphs cannot use such memory.
    """
    pinned = device.pinned(size)
    return np.empty(size, np.uint8) if pinned is None else pinned


def host_bytes(address: int, size: int) -> Bytes:
    """View host memory that is known by its address."""
    return np.frombuffer(memoryview((ctypes.c_uint8 * size).from_address(address)), np.uint8)
