"""Starts and queries the NVIDIA driver. Nothing here makes a context or needs CuPy."""

import os
import platform
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

from ninfer_cli.base.errors import GpuError, NinferError, NoGpuError
from ninfer_cli.gpu.compile.toolchain import INSTALL_HINT
from ninfer_cli.gpu.device import Card
from ninfer_cli.gpu.tiers import TIERS, nearest_tier

NAME_BYTES = 256


def open_driver() -> Any:
    """Call `cuInit`, and return the bindings of the driver API."""
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise NoGpuError(f"CUDA support is not installed; {INSTALL_HINT}") from error
    try:
        (status,) = driver.cuInit(0)
    except (OSError, RuntimeError) as error:
        raise NoGpuError("no NVIDIA driver was found; install one to use a GPU") from error
    if status != 0:
        raise NoGpuError(f"the NVIDIA driver offers no GPU ({status.name}); check nvidia-smi and CUDA_VISIBLE_DEVICES")
    return driver


@contextmanager
def driver_starting(backend: str) -> Iterator[None]:
    """Run `cuInit` on a thread during the block, if `backend` may need a GPU and there is a driver.

    Parsing a large tokenizer holds the GIL throughout, so only one long call into C can run beside it. The bindings
    are therefore loaded first. A failure is dropped here: whoever opens the GPU calls `open_driver` again.
    """
    with ThreadPoolExecutor(1, "cuInit") as pool:
        if backend != "cpu" and installed_cuda_version():
            pool.submit(open_driver)
        yield


def installed_cuda_version() -> int:
    """Load the driver without starting it, and return its `cuda_version`, or 0 if there is no driver."""
    try:
        from cuda.bindings import driver

        return cuda_version(driver)
    except (ImportError, OSError, RuntimeError, GpuError):
        return 0


def cuda_version(driver: Any) -> int:
    """The newest CUDA that the driver serves: 12040 for 12.4."""
    return int(checked(driver.cuDriverGetVersion())[0])


def find_handle(driver: Any, index: int) -> Any:
    (count,) = checked(driver.cuDeviceGetCount())
    if not 0 <= index < count:
        raise NinferError(f"there is no GPU {index}; --device takes 0 to {count - 1} here")
    return checked(driver.cuDeviceGet(index))[0]


def describe_card(driver: Any, handle: Any) -> Card:
    """Describe a card, with NINFER_TIER and NINFER_PDL applied."""

    attribute = partial(_attribute, driver, handle)
    (name,) = checked(driver.cuDeviceGetName(NAME_BYTES, handle))
    capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
    card = Card(
        name=name.split(b"\0")[0].decode(errors="replace"),
        capability=capability,
        sm_count=attribute("MULTIPROCESSOR_COUNT"),
        block_shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        pdl=setting("NINFER_PDL", ("0", "1"), "1") == "1" and TIERS[nearest_tier(capability)].pdl,
        integrated=bool(attribute("INTEGRATED")),
        has_desktop=under_wsl() or bool(attribute("KERNEL_EXEC_TIMEOUT")),  # A display's watchdog sets that limit.
    )
    return card.with_forced_tier()


def shares_registered_addresses(driver: Any, handle: Any) -> bool:
    """Whether a process can pin memory of its own, which kernels then reach by the host's addresses."""
    names = ("HOST_REGISTER_SUPPORTED", "CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM")
    return all(_attribute(driver, handle, name) for name in names)


def memory_bandwidth(index: int) -> float:
    """The nominal bytes a second of a GPU's memory, which transfers twice in a clock cycle."""
    driver = open_driver()
    attribute = partial(_attribute, driver, find_handle(driver, index))
    return 2 * attribute("MEMORY_CLOCK_RATE") * 1e3 * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8


def _attribute(driver: Any, handle: Any, name: str) -> int:
    key = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(checked(driver.cuDeviceGetAttribute(key, handle))[0])


def under_wsl() -> bool:
    """Whether Linux runs under Windows. The kernel's name shows it, even in a container."""
    return "microsoft" in platform.release().lower()


def setting(variable: str, choices: Collection[str], default: str) -> str:
    value = os.environ.get(variable, default)
    if value not in choices:
        raise NinferError(f"{variable} is {value!r}; unset it or use one of {', '.join(choices)}")
    return value


def checked(result: Sequence[Any]) -> list[Any]:
    """Check the status in a binding's result, and return the values after it."""
    status, *values = result
    if status != 0:
        raise GpuError(f"the GPU failed: {status.name}")
    return values
