"""The generations of GPU that the kernels know, and what each may use."""

import os
from dataclasses import dataclass

from ninfer_cli.base.errors import NinferError, NoGpuError
from ninfer_cli.base.memory import KIB

VARIABLE = "NINFER_TIER"
VOLTA, TURING, HOPPER = 70, 75, 90


@dataclass(frozen=True)
class Tier:
    """The kernel code and limits for one generation of GPU. Its key in `TIERS` is a compute capability."""

    family: str
    primitives: str
    """The folder under `kernels/arch` with its `primitives.cuh`."""
    block_shared_bytes: int
    pdl: bool
    """Whether it uses programmatic dependent launch."""
    usual_card: str
    sm_count: int
    """The SM count of `usual_card`."""
    threads: int
    """The most threads that an SM holds."""

    @property
    def has_bf16(self) -> bool:
        return self.primitives == "sm80"


TIERS = {
    70: Tier("Volta", "sm70", 96 * KIB, False, "V100", 80, 2048),
    75: Tier("Turing", "sm75", 64 * KIB, False, "T4", 40, 1024),
    80: Tier("Ampere", "sm80", 163 * KIB, False, "A100", 108, 2048),
    86: Tier("Ampere", "sm80", 99 * KIB, False, "RTX 3090", 82, 1536),
    89: Tier("Ada", "sm80", 99 * KIB, False, "RTX 4090", 128, 1536),
    90: Tier("Hopper", "sm80", 227 * KIB, True, "H100 SXM", 132, 2048),
    100: Tier("Blackwell", "sm80", 227 * KIB, True, "B200", 148, 2048),
    120: Tier("Blackwell", "sm80", 99 * KIB, True, "RTX 5090", 170, 1536),
}


def nearest_tier(capability: int) -> int:
    """The newest tier whose instructions a card of this capability has."""
    if capability < min(TIERS):
        raise NoGpuError(f"the CUDA kernels need sm_{min(TIERS)} or newer, and this GPU is sm_{capability}")
    return max(tier for tier in TIERS if tier <= capability)


def forced_tier(capability: int) -> int | None:
    """The tier that NINFER_TIER asks a card of this capability to run, if it is set."""
    value = os.environ.get(VARIABLE)
    if not value:
        return None
    choices = [str(tier) for tier in TIERS if tier <= capability]
    if value not in choices:
        raise NinferError(f"{VARIABLE} is {value!r}; unset it or, on sm_{capability}, use one of {', '.join(choices)}")
    return int(value)


def architecture(capability: int) -> str:
    """The compiler's target, such as `sm_90a`. It follows the card, whatever the tier."""
    return f"sm_{capability}a" if capability in (90, 120) else f"sm_{capability}"
