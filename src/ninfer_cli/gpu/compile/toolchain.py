"""Which cards, CUDA packages and drivers work together, and what to install when they do not."""

from ninfer_cli.base.errors import NoGpuError
from ninfer_cli.gpu.tiers import architecture

INSTALL_HINT = "in ninfer's checkout run: pip install '.[cuda13]' (or '.[cuda12]' for Volta or a driver older than 580)"
OLDEST_DRIVERS = {12: 525, 13: 580}
"""The oldest driver for each major version of CUDA."""

_OLDEST_FOR_CUDA_13 = 75
_CONSUMER_BLACKWELL = range(120, 130)
_FIRST_FOR_CONSUMER_BLACKWELL = (13, 1)  # earlier ones miscompile it


def check_compiler(capability: int, compiler: str) -> None:
    """Raise `NoGpuError` if the NVRTC of this version is known not to serve the card."""
    version = tuple(int(part) for part in compiler.split(".")[:2])
    target = architecture(capability)
    if capability < _OLDEST_FOR_CUDA_13 and version[0] >= 13:
        raise NoGpuError(f"CUDA {compiler} cannot compile for {target}; {_switch(capability, version[0], 12)}")
    if capability in _CONSUMER_BLACKWELL and version < _FIRST_FOR_CONSUMER_BLACKWELL:
        raise NoGpuError(f"{target} needs CUDA 13.1 or newer, not {compiler}; {_switch(capability, version[0], 13)}")


def check_driver(capability: int, driver: int, packages: int) -> None:
    """Raise `NoGpuError` unless a driver for CUDA `driver` (12040 for 12.4) runs packages of this major version.

    A cubin loads on any driver of its compiler's major version, so minor versions do not matter.
    """
    if driver // 1000 >= packages:
        return
    problem = f"the NVIDIA driver is for CUDA {driver_version(driver)}, too old for the CUDA {packages} packages"
    if packages > 12 and driver // 1000 == 12 and capability not in _CONSUMER_BLACKWELL:
        raise NoGpuError(
            f"{problem}; update it to {OLDEST_DRIVERS[13]} or newer, or {_switch(capability, packages, 12)}"
        )
    raise NoGpuError(f"{problem}; update it to {OLDEST_DRIVERS.get(packages, 'the latest')} or newer")


def driver_version(driver: int) -> str:
    return f"{driver // 1000}.{driver % 1000 // 10}"


def _switch(capability: int, installed: int, wanted: int) -> str:
    """Word the command that changes CUDA's version. CuPy's builds share files, and load the newest cuBLAS."""
    newer_cublas = " nvidia-cublas" if installed > wanted else ""
    removal = f"pip uninstall -y cupy-cuda{installed}x{newer_cublas} && " if installed != wanted else ""
    floor = " 'cuda-toolkit>=13.1'" if capability in _CONSUMER_BLACKWELL else ""
    return f"in ninfer's checkout run: {removal}pip install '.[cuda{wanted}]'{floor}"
