"""A stand-in for the driver, so that any card and toolchain can be tried and no GPU is touched."""

from dataclasses import dataclass

from cuda.bindings import driver

from ninfer_cli.gpu import cuda_device
from ninfer_cli.gpu.compile import nvrtc as compiler

SUCCESS = driver.CUresult.CUDA_SUCCESS


@dataclass
class Machine:
    capability: int = 90
    shared_kib: int = 227
    driver_cuda: int = 13000
    compiler: str = "13.1.80"

    def install(self, monkeypatch):
        attributes = {
            "COMPUTE_CAPABILITY_MAJOR": self.capability // 10,
            "COMPUTE_CAPABILITY_MINOR": self.capability % 10,
            "MULTIPROCESSOR_COUNT": 12,
            "MEMORY_CLOCK_RATE": 9_001_000,
            "GLOBAL_MEMORY_BUS_WIDTH": 128,
            "HOST_REGISTER_SUPPORTED": 1,
            "CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM": 0,
            "INTEGRATED": 0,
            "KERNEL_EXEC_TIMEOUT": 0,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": self.shared_kib << 10,
        }
        functions = {
            "cuInit": lambda flags: (SUCCESS,),
            "cuDriverGetVersion": lambda: (SUCCESS, self.driver_cuda),
            "cuDeviceGetCount": lambda: (SUCCESS, 1),
            "cuDeviceGet": lambda index: (SUCCESS, index),
            "cuDeviceGetName": lambda size, handle: (SUCCESS, b"Test card\0 "),
            "cuDeviceGetAttribute": lambda key, _: (SUCCESS, attributes[key.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]),
            "cuDevicePrimaryCtxSetFlags": lambda handle, flags: (SUCCESS,),
            "cuDevicePrimaryCtxRetain": lambda handle: (SUCCESS, None),
        }
        for name, function in functions.items():
            monkeypatch.setattr(driver, name, function)
        for module in (compiler, cuda_device):
            monkeypatch.setattr(module, "compiler_version", lambda: self.compiler)
        monkeypatch.setattr(cuda_device, "_import_cupy", lambda: None)
        monkeypatch.setattr(cuda_device, "_cupy_version", lambda: int(self.compiler[:2]))


def remove_driver(monkeypatch):
    def fail(flags):
        raise RuntimeError("cannot load libcuda.so.1")

    monkeypatch.setattr(driver, "cuInit", fail)
