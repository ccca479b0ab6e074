"""The settings of a runtime."""

from dataclasses import dataclass
from pathlib import Path

from ninfer_cli.base.errors import NinferError
from ninfer_cli.engine.ranges import check_range
from ninfer_cli.engine.speculation import Speculation
from ninfer_cli.ops.batch import KV_DTYPES

BACKENDS = ("auto", "cuda", "cpu")
DEVICE_PROFILES = ("auto", "off", "calibrate")
MISSING_KV_DTYPES = ("fp8", "rk8v4", "rk4v4", "rk4v4-e8", "rk2v4-e8", "nvfp4", "k8v4", "bf16p")
"""NInfer's other formats."""
MAX_CONTEXT = 2**24
"""Positions are rotated in fp32, which counts exactly up to here."""
MAX_PREFILL_CHUNK = 2**15
MAX_SLOTS = 256
MOST_DEFAULT_SLOTS = 64


@dataclass(frozen=True)
class RuntimeOptions:
    """None leaves a size to be chosen from the model and the free memory."""

    backend: str = "auto"
    device: int = 0
    max_context: int | None = None
    """Tokens in one sequence, prompt and output together."""
    kv_capacity: int | None = None
    """Tokens in the KV cache that all sequences share."""
    kv_headroom_mib: int | None = None
    """Memory to leave free."""
    prefill_chunk: int | None = None
    """Prompt tokens in one pass."""
    slots: int | None = 1
    """Sequences that run together."""
    prefix_cache: bool = False
    """Whether prompts resume from earlier ones. A resumed run may differ from a cold one by rounding."""
    host_cache_mib: int | None = None
    """Host memory that the prefix cache spills to."""
    cuda_graph: bool = True
    kv_dtype: str = "bf16"
    """How the KV cache is stored."""
    device_profile: str = "auto"
    """Whether the card's measured routes are used (auto), left aside (off) or measured again (calibrate)."""
    device_profile_path: Path | None = None
    """The file of those routes, if not the default one."""
    speculation: Speculation | None = None

    def __post_init__(self) -> None:
        if self.backend not in BACKENDS:
            raise NinferError(f"there is no backend {self.backend!r}; choose one of {', '.join(BACKENDS)}")
        if problem := kv_dtype_problem(self.kv_dtype):
            raise NinferError(problem)
        if self.device_profile not in DEVICE_PROFILES:
            raise NinferError(
                f"device-profile must be one of {', '.join(DEVICE_PROFILES)}, not {self.device_profile!r}"
            )
        check_range("device", self.device, 0)
        check_range("max-context", self.max_context, 1, MAX_CONTEXT)
        check_range("kv-capacity", self.kv_capacity, 1)
        check_range("kv-headroom-mib", self.kv_headroom_mib, 0)
        check_range("host-cache-mib", self.host_cache_mib, 0)
        check_range("prefill-chunk", self.prefill_chunk, 1, MAX_PREFILL_CHUNK)
        check_range("the number of sequences", self.slots, 1, MAX_SLOTS)
        if self.kv_capacity and self.max_context and self.kv_capacity < self.max_context:
            raise NinferError(f"kv-capacity ({self.kv_capacity:,}) must be at least max-context ({self.max_context:,})")

    @property
    def most_slots(self) -> int:
        return self.slots or MOST_DEFAULT_SLOTS


def kv_dtype_problem(name: str) -> str | None:
    """Why a KV format cannot be had, or None if it can."""
    if name in KV_DTYPES:
        return None
    problem = "this version does not have the" if name in MISSING_KV_DTYPES else "there is no"
    return f"{problem} KV format {name!r}; choose {' or '.join(KV_DTYPES)}"
