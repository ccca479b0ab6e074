"""A host whose driver and CuPy are mocks that run nothing."""

import mmap
import platform
from dataclasses import dataclass, field
from types import SimpleNamespace

from cuda.bindings import driver

from ninfer_cli.base.memory import GIB
from ninfer_cli.engine.load import backends as processors
from ninfer_cli.gpu import cuda_device, pinning
from ninfer_cli.gpu.cuda_device import CudaDevice
from tests.gpu.machine import SUCCESS, Machine
from tests.ops.cuda.support.devices import DryDevice

WSL, LINUX = "5.15.167.4-microsoft-standard-WSL2", "6.8.0-52-generic"


class RefusedError(Exception):
    pass


class Pinned(mmap.mmap):
    ptr = 1 << 50


@dataclass
class Host:
    """It refuses to pin more than `pinnable` bytes in all, and after one refusal refuses everything."""

    kernel: str = LINUX
    pinnable: int = 1 << 40
    driver_free: int = 23 * GIB
    available: int = 32 * GIB
    attributes: set = field(default_factory=set)
    pinned: int = 0
    refusals: int = 0

    def pin(self, size, flags):
        if self.refusals or self.pinned + size > self.pinnable:
            self.refusals += 1
            raise RefusedError("cudaErrorMemoryAllocation: out of memory")
        self.pinned += size
        return Pinned(-1, 1 if flags else size)

    def install(self, monkeypatch):
        Machine().install(monkeypatch)
        usual = driver.cuDeviceGetAttribute

        def attribute(key, handle):
            return (SUCCESS, 1) if key.name.removeprefix("CU_DEVICE_ATTRIBUTE_") in self.attributes else usual(key, 0)

        runtime = SimpleNamespace(setDevice=int, CUDARuntimeError=RefusedError, hostAllocMapped=2)
        runtime.memGetInfo = lambda: (self.driver_free, 0)
        cupy = SimpleNamespace(runtime=runtime, Stream=dict, PinnedMemory=self.pin)
        cupy.PinnedMemoryPointer = lambda memory, offset: memory
        monkeypatch.setattr(driver, "cuDeviceGetAttribute", attribute)
        monkeypatch.setattr(cuda_device, "_import_cupy", lambda: cupy)
        monkeypatch.setattr(cuda_device, "CudaDevice", open_dry)
        monkeypatch.setattr(platform, "release", lambda: self.kernel)
        for module in (cuda_device, pinning, processors):
            monkeypatch.setattr(module, "free_host_bytes", lambda: self.available)
        return self


def open_dry(index):
    """The real device's decisions about memory, on a device that runs nothing."""
    real = CudaDevice(index)
    dry = DryDevice(real.card)
    dry.free_bytes, dry.pinned, dry.mapped = real.free_bytes, real.pinned, real.mapped
    dry.map_weights = real.map_weights
    return dry
