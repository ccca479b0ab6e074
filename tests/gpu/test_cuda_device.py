"""Each reason why a GPU cannot be opened gets one line. The driver is a stand-in, so no GPU is needed or touched."""

import sys
import threading
from types import SimpleNamespace

import pytest
from cuda.bindings import driver

from ninfer_cli.base.errors import NinferError, NoGpuError
from ninfer_cli.gpu.cuda_device import CudaDevice
from ninfer_cli.gpu.driver import driver_starting

SUCCESS = driver.CUresult.CUDA_SUCCESS


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    """One sm_86 card, a working driver, and no CuPy."""
    machine = SimpleNamespace(major=8, minor=6)

    def attribute(key, handle):
        return SUCCESS, getattr(machine, key.name.rpartition("_")[2].lower(), 1)

    functions = {
        "cuInit": lambda flags: (SUCCESS,),
        "cuDeviceGetCount": lambda: (SUCCESS, 1),
        "cuDeviceGet": lambda index: (SUCCESS, index),
        "cuDeviceGetName": lambda size, handle: (SUCCESS, b"Test card\0 "),
        "cuDeviceGetAttribute": attribute,
        "cuDevicePrimaryCtxSetFlags": lambda handle, flags: (SUCCESS,),
        "cuDevicePrimaryCtxRetain": lambda handle: (SUCCESS, None),
    }
    for name, function in functions.items():
        monkeypatch.setattr(driver, name, function)
    for module in ("cupy", "cupy.cuda"):
        monkeypatch.setitem(sys.modules, module, None)
    for variable in ("NINFER_CUDA_SYNC", "NINFER_PDL"):
        monkeypatch.delenv(variable, raising=False)
    return machine


def assert_refused(kind, pattern, index=0):
    """Only a `NoGpuError` lets `--backend auto` go on with the CPU."""
    with pytest.raises(NinferError, match=pattern) as caught:
        CudaDevice(index)
    assert type(caught.value) is kind
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("error", [RuntimeError, OSError])
def test_no_driver(monkeypatch, error):
    def fail(flags):
        raise error("cannot load\nlibcuda.so.1")

    monkeypatch.setattr(driver, "cuInit", fail)
    assert_refused(NoGpuError, "no NVIDIA driver.*install")


def test_a_driver_without_a_gpu(monkeypatch):
    monkeypatch.setattr(driver, "cuInit", lambda flags: (driver.CUresult.CUDA_ERROR_NO_DEVICE,))
    assert_refused(NoGpuError, "CUDA_ERROR_NO_DEVICE.*CUDA_VISIBLE_DEVICES")


def test_pinned_memory_goes_to_its_caller_though_another_thread_pins_meanwhile():
    class Interleaved(list):
        def append(self, memory):
            self.extend([memory, SimpleNamespace(ptr=0)])

    device, runtime = object.__new__(CudaDevice), SimpleNamespace(setDevice=int, hostAllocMapped=2)
    cuda = SimpleNamespace(runtime=runtime, PinnedMemory=lambda size, flags: SimpleNamespace(ptr=4096))
    vars(device).update(_index=0, _registers=False, _held=Interleaved(), _cuda=cuda)
    assert device.mapped(64) == 4096


def test_no_bindings(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    assert_refused(NoGpuError, r"not installed.*pip install '\.\[cuda13\]'")


def test_no_cupy():
    assert_refused(NoGpuError, r"CuPy is missing.*pip install '\.\[cuda13\]'")


def test_a_card_that_is_too_old(machine):
    machine.major, machine.minor = 6, 1
    assert_refused(NoGpuError, "sm_70 or newer.*sm_61")


@pytest.mark.parametrize("index", [-1, 1])
def test_a_card_that_is_not_there(index):
    assert_refused(NinferError, f"no GPU {index}.*--device", index)


@pytest.mark.parametrize(
    ("variable", "value", "choices"),
    [("NINFER_CUDA_SYNC", "fast", "spin, yield"), ("NINFER_CUDA_SYNC", "a\nb", "auto"), ("NINFER_PDL", "off", "0, 1")],
)
def test_a_bad_setting(monkeypatch, variable, value, choices):
    monkeypatch.setenv(variable, value)
    assert_refused(NinferError, f"{variable} is .*{choices}")


@pytest.mark.parametrize(("backend", "version", "calls"), [("auto", 13000, 1), ("cpu", 13000, 0), ("auto", 0, 0)])
def test_the_driver_starts_early_on_another_thread_and_a_failure_waits(monkeypatch, backend, version, calls):
    threads = []

    def initialise(flags):
        threads.append(threading.current_thread())
        return (driver.CUresult.CUDA_ERROR_NO_DEVICE,)

    monkeypatch.setattr(driver, "cuInit", initialise)
    monkeypatch.setattr(driver, "cuDriverGetVersion", lambda: (SUCCESS, version))
    with driver_starting(backend):
        pass
    assert len(threads) == calls
    assert threading.current_thread() not in threads
