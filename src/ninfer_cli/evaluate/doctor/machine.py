"""What `ninfer doctor` says about the machine. Whatever is missing is described, not raised."""

import os
import platform
from collections.abc import Iterator
from contextlib import closing, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import ninfer_cli
from ninfer_cli.base.errors import NinferError, NoGpuError
from ninfer_cli.base.memory import KIB, MIB
from ninfer_cli.gpu import cuda_device
from ninfer_cli.gpu.compile.cache import default_folder
from ninfer_cli.gpu.compile.nvrtc import check_target, compiler_version
from ninfer_cli.gpu.compile.toolchain import driver_version
from ninfer_cli.gpu.device import Card
from ninfer_cli.gpu.driver import cuda_version, describe_card, find_handle, open_driver
from ninfer_cli.gpu.profile.file import profile_path
from ninfer_cli.gpu.profile.lookup import read_profile
from ninfer_cli.gpu.tiers import TIERS, architecture, nearest_tier

PACKAGES = ("numpy", "cuda-bindings", "cupy-cuda13x", "cupy-cuda12x")
SETTINGS = ("NINFER_TIER", "NINFER_PDL", "NINFER_CUDA_SYNC", "CUDA_VISIBLE_DEVICES")


def describe_machine(index: int, named_profile: Path | None) -> dict[str, str]:
    """Return a line of text for each heading. A bad setting or GPU index still raises."""
    lines = {
        "ninfer": f"{ninfer_cli.__version__}, Python {platform.python_version()}, {platform.platform()}",
        "packages": ", ".join(_packages()),
        "card": "none",
        "driver": "unknown",
        "compiler": _compiler(),
        "tier": "none",
        "profile": f"none without a card; the file is {profile_path(named_profile)}",
        "cache": _cache(),
    }
    if settings := [f"{name}={os.environ[name]!r}" for name in SETTINGS if name in os.environ]:
        lines["settings"] = " ".join(settings)
    try:
        driver = open_driver()
        lines["driver"] = f"for CUDA {driver_version(cuda_version(driver))}"
        card = describe_card(driver, find_handle(driver, index))
        lines["card"] = f"{card.name}, {architecture(card.capability)}, {card.sm_count} SMs"
        lines["tier"] = _tier(card)
        lines["profile"] = read_profile(card, named_profile).describe()
        check_target(card.capability)
        with closing(cuda_device.CudaDevice(index)) as device:
            lines["GPU"] = f"usable, {device.free_bytes() // MIB:,} MiB free"
    except NoGpuError as error:
        lines["GPU"] = f"not usable: {error}"
    return lines


def _packages() -> Iterator[str]:
    for name in PACKAGES:
        with suppress(PackageNotFoundError):
            yield f"{name} {version(name)}"


def _compiler() -> str:
    try:
        return f"NVRTC {compiler_version()}"
    except NinferError as error:
        return str(error)


def _tier(card: Card) -> str:
    forced = "" if card.tier == nearest_tier(card.capability) else ", forced"
    features = (
        f"{'bf16' if card.has_bf16 else 'fp16'} tensor cores",
        f"{card.block_shared_bytes // KIB} KiB of shared memory a block",
        "PDL on" if card.pdl else "PDL off",
    )
    return f"{card.tier} ({TIERS[card.tier].family}{forced}): {', '.join(features)}"


def _cache() -> str:
    folder = default_folder()
    try:
        sizes = [entry.stat().st_size for entry in folder.glob("*.bin")]
    except OSError as error:
        return f"{folder}: {error.strerror}"
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    writable = os.path.isdir(existing) and os.access(existing, os.W_OK)
    return f"{folder}: {len(sizes)} kernels, {sum(sizes) / MIB:.1f} MiB{'' if writable else ', not writable'}"
