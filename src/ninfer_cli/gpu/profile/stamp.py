"""The record of what measured a profile entry, and when. Nothing depends on it: it is for whoever reads the file."""

from datetime import UTC, datetime

from ninfer_cli.base.errors import NoGpuError
from ninfer_cli.gpu.compile.nvrtc import compiler_version


def stamp(build: str) -> dict[str, object]:
    """CUDA's versions are written as it reports them, 13010 for 13.1, or as 0 if they are unknown."""
    return {
        "ninfer_build": build,
        "cuda_driver": _driver_version(),
        "cuda_runtime": _toolkit_version(),
        "date": datetime.now(UTC).date().isoformat(),
    }


def _driver_version() -> int:
    try:
        from cuda.bindings import driver

        return int(driver.cuDriverGetVersion()[1] or 0)
    except (ImportError, OSError, RuntimeError):
        return 0


def _toolkit_version() -> int:
    try:
        major, minor, *_ = compiler_version().split(".")
        return 1000 * int(major) + 10 * int(minor)
    except (NoGpuError, ValueError):
        return 0
