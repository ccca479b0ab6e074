"""A real GPU: CuPy for memory, streams, graphs and cuBLAS, and the driver API for launches with attributes."""

import ctypes
import logging
import threading
import warnings
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial, wraps
from math import inf
from typing import Any, Concatenate, ParamSpec, TypeVar
from weakref import WeakSet

import numpy as np

from ninfer_cli.base.errors import GpuError, NinferError, NoGpuError
from ninfer_cli.base.memory import MIB, free_host_bytes, gc_paused
from ninfer_cli.base.progress import Progress, silent
from ninfer_cli.gpu.compile.cache import KernelCache
from ninfer_cli.gpu.compile.nvrtc import compiler_version
from ninfer_cli.gpu.compile.toolchain import INSTALL_HINT, check_compiler, check_driver
from ninfer_cli.gpu.cublas import OPERAND_TYPES, Cublas
from ninfer_cli.gpu.cublas_lt import WORKSPACE_BYTES, CublasLt
from ninfer_cli.gpu.device import Argument, Bytes, Gemm, Grid, Kernel, Pointer
from ninfer_cli.gpu.driver import (
    checked,
    cuda_version,
    describe_card,
    find_handle,
    open_driver,
    setting,
    shares_registered_addresses,
    under_wsl,
)
from ninfer_cli.gpu.pinning import THREADS, RegisteredMemory, pin_all

log = logging.getLogger("ninfer")

WSL_MAX_PINNED = 32 * MIB
"""WSL2 may refuse to pin more than 500 MB in all, and a refusal can spoil later requests, so none is risked.
Only weights that do not fit the card are pinned there regardless."""
MIN_REGISTERED = 64 * MIB
"""Larger mapped memory is cleared by our threads, as the driver would take seconds over a host cache."""
SYNC_FLAGS = {"auto": 0, "spin": 1, "yield": 2, "blocking": 4}
"""The driver's context flags for each value of NINFER_CUDA_SYNC."""
ALL_SHARED = 100
"""The shared-memory carveout in per cent. An SM changes it only when idle, so all kernels ask for the same."""
ARGUMENT_TYPES = {Pointer: ctypes.c_void_p, int: ctypes.c_int, float: ctypes.c_float}

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def _on_device(
    method: Callable[Concatenate["CudaDevice", Parameters], Result],
) -> Callable[Concatenate["CudaDevice", Parameters], Result]:
    """Makes the device current, whichever thread calls, and turns CuPy's errors into ours."""

    @wraps(method)
    def guarded(self: "CudaDevice", /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        try:
            self._cuda.runtime.setDevice(self._index)
            return method(self, *args, **kwargs)
        except (self._cuda.runtime.CUDARuntimeError, self._cuda.driver.CUDADriverError) as error:
            raise GpuError(f"the GPU failed: {error}") from error

    return guarded


@dataclass(eq=False)
class _Mark:
    event: Any
    wait: Callable[[], None]

    def __call__(self) -> None:
        self.wait()


class CudaDevice:
    """The `Device` for the GPU with this CUDA index."""

    def __init__(self, index: int) -> None:
        sync = setting("NINFER_CUDA_SYNC", SYNC_FLAGS, "auto")
        self._driver = open_driver()
        self._index = index
        self._blocking = sync == "blocking"
        handle = find_handle(self._driver, index)
        self.card = describe_card(self._driver, handle)
        self._registers = shares_registered_addresses(self._driver, handle) and not under_wsl()
        check_compiler(self.card.capability, compiler_version())
        checked(self._driver.cuDevicePrimaryCtxSetFlags(handle, SYNC_FLAGS[sync]))
        # Making the context and importing CuPy each take a good part of a second, and only the import needs Python.
        context = threading.Thread(target=self._driver.cuDevicePrimaryCtxRetain, args=(handle,))
        context.start()
        try:
            self._cuda = _import_cupy()
        finally:
            context.join()
        packages = max(int(compiler_version().partition(".")[0]), _cupy_version())
        check_driver(self.card.capability, cuda_version(self._driver), packages)
        try:
            self._cuda.runtime.setDevice(index)
            self._stream = self._cuda.Stream(non_blocking=True)
        except self._cuda.runtime.CUDARuntimeError as error:
            raise NoGpuError(f"the {self.card.name} cannot be used: {error}") from error
        self._cache = KernelCache(self.card.capability, tier=self.card.tier)
        self._functions: dict[Kernel, Any] = {}
        self._held: list[Any] = []
        self._pinning_warning = threading.Lock()
        """The thread that warns takes this for good."""
        self._given_out: WeakSet[Callable[[], None]] = WeakSet()
        """The graphs and marks that callers hold."""
        self._pdl_attribute = self._driver.CUlaunchAttribute()
        self._pdl_attribute.id = self._driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        self._pdl_attribute.value.programmaticStreamSerializationAllowed = 1

    @_on_device
    def free_bytes(self) -> int:
        """On an integrated GPU, the page cache counts as free, although the driver reports it as used."""
        free = int(self._cuda.runtime.memGetInfo()[0])
        return max(free, free_host_bytes()) if self.card.integrated else free

    @_on_device
    def allocate(self, size: int) -> Pointer:
        try:
            memory = self._cuda.Memory(size)
        except self._cuda.runtime.CUDARuntimeError as error:
            raise NinferError(
                f"not enough GPU memory: {size:,} more bytes needed, {self.free_bytes():,} free; "
                "lower --max-context or free some"
            ) from error
        self._held.append(memory)
        return Pointer(memory.ptr)

    @_on_device
    def pinned(self, size: int) -> Bytes | None:
        memory = self._pin(size, 0)
        return None if memory is None else np.frombuffer(self._cuda.PinnedMemoryPointer(memory, 0), np.uint8, size)

    @_on_device
    def mapped(self, size: int) -> Pointer | None:
        """With unified addressing, the host's pointer is valid on the device."""
        if self._registers and MIN_REGISTERED <= size <= free_host_bytes():
            with suppress(self._cuda.runtime.CUDARuntimeError, OSError):
                self._held.append(memory := RegisteredMemory(self._cuda.runtime, size, THREADS))
                return Pointer(memory.ptr)
        memory = self._pin(size, self._cuda.runtime.hostAllocMapped)
        return None if memory is None else Pointer(memory.ptr)

    def map_weights(self, sizes: Sequence[int], progress: Progress) -> list[Pointer]:
        pieces = pin_all(self._cuda, self._index, sizes, self._registers, progress)
        self._held += pieces
        return [Pointer(piece.ptr) for piece in pieces]

    @_on_device
    def upload(self, target: Pointer, source: Bytes) -> None:
        runtime = self._cuda.runtime
        runtime.memcpyAsync(target, source.ctypes.data, source.nbytes, runtime.memcpyHostToDevice, self._stream.ptr)

    @_on_device
    def download(self, target: Bytes, source: Pointer) -> None:
        runtime = self._cuda.runtime
        runtime.memcpyAsync(target.ctypes.data, source, target.nbytes, runtime.memcpyDeviceToHost, self._stream.ptr)

    @_on_device
    def clear(self, target: Pointer, size: int) -> None:
        self._cuda.runtime.memsetAsync(target, 0, size, self._stream.ptr)

    @_on_device
    def load(self, kernels: Collection[Kernel], progress: Progress, seconds: float = inf) -> None:
        driver, attribute = self._driver, self._driver.CUfunction_attribute
        missing = [kernel for kernel in kernels if kernel not in self._functions]
        for kernel, cubin in self._cache.fetch(missing, progress, seconds).items():
            module = self._cuda.Module()
            module.load(cubin)
            self._held.append(module)
            function = driver.CUfunction(module.get_function(kernel.name).ptr)
            for name, value in (
                (attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, kernel.shared_bytes),
                (attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, ALL_SHARED),
            ):
                checked(driver.cuFuncSetAttribute(function, name, value))
            self._functions[kernel] = function

    @_on_device
    def launch(self, kernel: Kernel, grid: Grid, arguments: Sequence[Argument], pdl: bool = True) -> None:
        if kernel not in self._functions:
            self.load([kernel], silent)
        config = self._driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = grid
        config.blockDimX, config.blockDimY, config.blockDimZ = kernel.threads, 1, 1
        config.sharedMemBytes = kernel.shared_bytes
        config.hStream = self._stream.ptr
        if pdl and self.card.pdl:
            config.attrs, config.numAttrs = [self._pdl_attribute], 1
        types = tuple([ARGUMENT_TYPES[type(argument)] for argument in arguments])
        checked(self._driver.cuLaunchKernelEx(config, self._functions[kernel], (tuple(arguments), types), 0))

    @_on_device
    def gemm(self, gemm: Gemm) -> None:
        if gemm.operands not in OPERAND_TYPES:
            self._cublas_lt.multiply(gemm)
            return
        with self._stream:  # CuPy binds the handle to the current stream at every call
            self._cublas.multiply(gemm)

    @_on_device
    def capture(self, record: Callable[[], object]) -> Callable[[], None]:
        self._stream.begin_capture()
        try:
            record()
        finally:
            graph = self._stream.end_capture()
        return self._track(partial(self._call, graph.launch, self._stream))

    @_on_device
    def fork(self, record: Callable[[], object]) -> Callable[[], None]:
        main, side = self._stream, self._side_stream
        side.wait_event(self._event_after(main))
        self._stream = side
        try:
            record()
        finally:
            self._stream = main
        return partial(self._call, main.wait_event, self._event_after(side))

    @_on_device
    def mark(self) -> Callable[[], None]:
        event = self._cuda.Event(block=self._blocking, disable_timing=True)
        event.record(self._stream)
        return self._track(_Mark(event, partial(self._call, event.synchronize)))

    @_on_device
    def timestamp(self) -> object:
        """A graph's events can be read by the host only if they are recorded as external."""
        event, flags = self._cuda.Event(), self._driver.CUevent_record_flags
        kind = flags.CU_EVENT_RECORD_EXTERNAL if self._stream.is_capturing() else flags.CU_EVENT_RECORD_DEFAULT
        checked(self._driver.cuEventRecordWithFlags(event.ptr, self._stream.ptr, int(kind)))
        return event

    @_on_device
    def seconds_between(self, start: object, end: object) -> float:
        return float(self._cuda.get_elapsed_time(start, end)) / 1e3

    @_on_device
    def follow(self, mark: Callable[[], None]) -> None:
        assert isinstance(mark, _Mark)
        self._stream.wait_event(mark.event)

    def close(self) -> None:
        self._cache.close()
        try:
            self._call(self._stream.synchronize)
        except NinferError:
            # Whoever waited for the work has been told. A lost GPU frees nothing, and CuPy would print a traceback
            # for each object that it tried to free, so they are kept for good.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object([self._stream, *self._held, *self._given_out]))
        if cublas := vars(self).pop("_cublas", None):
            cublas.close()
        vars(self).pop("_cublas_lt", None)
        vars(self).pop("_side_stream", None)
        self._functions.clear()
        self._held.clear()

    def _pin(self, size: int, flags: int) -> Any:
        if size > WSL_MAX_PINNED and under_wsl():
            return None
        try:
            self._held.append(memory := self._cuda.PinnedMemory(size, flags))
        except self._cuda.runtime.CUDARuntimeError as error:
            if self._pinning_warning.acquire(blocking=False):
                log.warning("cannot pin %s bytes of host memory, so copies will be slower: %s", f"{size:,}", error)
            return None
        return memory

    def _event_after(self, stream: Any) -> Any:
        event = self._cuda.Event(disable_timing=True)
        event.record(stream)
        return event

    def _track(self, call: Callable[[], None]) -> Callable[[], None]:
        self._given_out.add(call)
        return call

    @_on_device
    def _call(self, function: Callable[..., None], *arguments: Any) -> None:
        function(*arguments)

    @cached_property
    def _side_stream(self) -> Any:
        self._held.append(stream := self._cuda.Stream(non_blocking=True))
        return stream

    @cached_property
    def _cublas(self) -> Cublas:
        return Cublas()

    @cached_property
    def _cublas_lt(self) -> CublasLt:
        return CublasLt(self._stream.ptr, self.allocate(WORKSPACE_BYTES))


@gc_paused()
def _import_cupy() -> Any:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # it warns of a missing CUDA toolkit, which is not needed
            import cupy.cuda
    except ImportError as error:
        raise NoGpuError(f"CuPy is missing; {INSTALL_HINT}") from error
    return cupy.cuda


def _cupy_version() -> int:
    """The major version of the CUDA that CuPy was built for."""
    from cupy_backends.cuda.api.driver import get_build_version

    return int(get_build_version()) // 1000
