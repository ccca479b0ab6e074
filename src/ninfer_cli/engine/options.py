"""The options that a model is loaded with."""

import logging
from dataclasses import dataclass, field, fields, replace
from math import inf
from pathlib import Path
from typing import Any

from ninfer_cli.base.errors import NinferError, check_range
from ninfer_cli.engine.spec.config import Speculation
from ninfer_cli.ops.config import Numerics, Yarn

log = logging.getLogger("ninfer")

BACKENDS = ("auto", "cuda", "cpu")
DEVICE_PROFILES = ("auto", "off", "calibrate")
KV_STAND_INS = {"rk4v4-e8": "rk4v4", "bf16p": "bf16"}
"""Maps NInfer's other KV formats to ours that are as accurate. `Engine(kv_dtype=)` takes whatever the flag does."""
DEFAULT_DISK_GIB = 64
MAX_DISK_GIB = 1 << 20
MAX_CONTEXT = 2**24
"""Positions are rotated in fp32, which counts exactly up to here."""
MAX_PREFILL_CHUNK = 2**15
MAX_SLOTS = 256
MAX_DEFAULT_SLOTS = 64
MAX_STAGES = 8
EXPERT_RESIDENCIES = ("auto", "device", "host")
MIN_EXPERT_STREAM_TOKENS = 65
"""Narrower passes may run an MoE layer as GEMVs, which fetch their own experts."""
RESIDENCIES = ("resident", "overlay", "cpu")
MIN_MERGED, MAX_MERGED = 64, 16_384
CPU_RESIDENCY_MERGED = 256
"""NInfer's default `max_merged` for its `cpu` residency, which is served by `overlay`."""


@dataclass(frozen=True)
class VisionOptions:
    overlay: bool = False
    """Whether the tower waits in host memory, and borrows the GPU's from the model while it runs."""
    max_merged: int = MAX_MERGED
    """The most tokens for one image or video."""
    mmproj: Path | None = None
    """The file of a GGUF model's tower, in place of one that lies beside the model."""

    def __post_init__(self) -> None:
        check_range("vision-max-merged", self.max_merged, MIN_MERGED, MAX_MERGED)

    @classmethod
    def asked(
        cls, wanted: bool, residency: str | None, max_merged: int | None, mmproj: Path | None = None
    ) -> "VisionOptions | None":
        """Combine the vision flags, or the `Engine` keywords of the same names. `mmproj` turns vision on."""
        if residency not in (None, *RESIDENCIES):
            raise NinferError(f"vision-residency must be one of {', '.join(RESIDENCIES)}, not {residency!r}")
        if not wanted and mmproj is None:
            if residency is not None or max_merged is not None:
                raise NinferError("--vision-residency and --vision-max-merged need --vision")
            return None
        if residency == "cpu":
            log.info("--vision-residency cpu is served by overlay, which also leaves the GPU's memory to the model")
        usual = CPU_RESIDENCY_MERGED if residency == "cpu" else MAX_MERGED
        return cls(
            residency in ("overlay", "cpu"), usual if max_merged is None else max_merged, mmproj and mmproj.absolute()
        )


@dataclass(frozen=True)
class DiskOptions:
    path: Path
    gib: float = DEFAULT_DISK_GIB
    """The budget of the whole folder, whichever models and servers fill it."""
    restore: bool = False
    """Whether entries are read as well as written."""

    def __post_init__(self) -> None:
        if not 0 < self.gib <= MAX_DISK_GIB:
            raise NinferError(f"disk-kv-gib must be a number above 0 and up to {MAX_DISK_GIB:,}, not {self.gib:g}")


@dataclass(frozen=True)
class DevicePlacement:
    """Where a model runs."""

    backend: str = "auto"
    device: int = 0
    devices: tuple[int, ...] = ()
    """The GPU of each pipeline stage, in place of `device`. One GPU may have several stages."""
    stage_layers: tuple[int, ...] = ()
    """The number of layers in each stage. By default it follows the GPUs' free memory."""
    expert_residency: str = "auto"
    """Where routed experts live. `device` keeps all other weights on the GPU too, and `auto` does if they fit."""
    expert_cache_mib: int | None = None
    """The GPU memory that caches experts, which a value puts on the host. By default it is all that is spare."""
    expert_stream_tokens: int | None = None
    """The tokens from which a pass streams all uncached experts. By default it is calibrated."""

    def __post_init__(self) -> None:
        if self.backend not in BACKENDS:
            raise NinferError(f"there is no backend {self.backend!r}; choose one of {', '.join(BACKENDS)}")
        for device in (self.device, *self.devices):
            check_range("device", device, 0)
        if self.device and self.devices:
            raise NinferError("device contradicts devices; leave one out")
        if len(self.devices) > MAX_STAGES:
            raise NinferError(f"--devices takes at most {MAX_STAGES} stages, not {len(self.devices)}")
        positive = all(isinstance(count, int) and count > 0 for count in self.stage_layers)
        if self.stage_layers and not (positive and len(self.stage_layers) == len(self.devices)):
            raise NinferError("--stage-layers needs --devices, and a positive count for each of them")
        if self.expert_residency not in EXPERT_RESIDENCIES:
            choices = ", ".join(EXPERT_RESIDENCIES)
            raise NinferError(f"expert-residency must be one of {choices}, not {self.expert_residency!r}")
        check_range("expert-cache-mib", self.expert_cache_mib, 0)
        check_range("expert-stream-tokens", self.expert_stream_tokens, MIN_EXPERT_STREAM_TOKENS)
        if self.expert_residency == "device" and self.expert_cache_mib is not None:
            raise NinferError("expert-cache-mib contradicts expert-residency device; leave one out")

    @property
    def host_experts(self) -> bool:
        """Whether experts go to the host even if they would fit the GPU."""
        return self.expert_residency == "host" or self.expert_cache_mib is not None

    @property
    def gpus(self) -> tuple[int, ...]:
        """The GPU of each stage, even where there is only one."""
        return self.devices or (self.device,)

    def check_stages(self, layers: int) -> None:
        if self.stage_layers and sum(self.stage_layers) != layers:
            raise NinferError(f"--stage-layers adds up to {sum(self.stage_layers)}, but the model has {layers} layers")
        if len(self.devices) > layers:
            raise NinferError(f"--devices names {len(self.devices)} stages, but the model has only {layers} layers")


@dataclass(frozen=True)
class RuntimeOptions:
    """None leaves a size to be chosen from the model and the free memory."""

    placement: DevicePlacement = field(default_factory=DevicePlacement)
    numerics: Numerics = field(default_factory=Numerics)
    max_context: int | None = None
    """Tokens in one sequence, prompt and output together."""
    kv_capacity: int | None = None
    """Tokens in the KV cache that all sequences share."""
    kv_headroom_mib: int | None = None
    prefill_chunk: int | None = None
    """Prompt tokens in one pass."""
    slots: int | None = 1
    """Sequences that run together."""
    spare_slots: bool = False
    """Whether one slot is joined by more, as far as the memory that its context leaves allows."""
    prefix_cache: bool = False
    """Whether prompts resume from earlier ones. A resumed run may differ from a cold one by rounding."""
    host_cache_mib: int | None = None
    """Host memory that the prefix cache spills to."""
    cuda_graph: bool = True
    device_profile: str = "auto"
    """Whether the card's autotuned kernel configs are used (auto), ignored (off) or measured again (calibrate)."""
    device_profile_path: Path | None = None
    kernel_wait: float = inf
    """The most seconds that a start waits for kernels after the weights. The rest compile in the background."""
    speculation: Speculation | None = None
    vision: VisionOptions | None = None
    disk: DiskOptions | None = None

    def __post_init__(self) -> None:
        if self.device_profile not in DEVICE_PROFILES:
            raise NinferError(
                f"device-profile must be one of {', '.join(DEVICE_PROFILES)}, not {self.device_profile!r}"
            )
        check_range("max-context", self.max_context, 1, MAX_CONTEXT)
        check_range("kv-capacity", self.kv_capacity, 1)
        check_range("kv-headroom-mib", self.kv_headroom_mib, 0)
        check_range("host-cache-mib", self.host_cache_mib, 0)
        check_range("prefill-chunk", self.prefill_chunk, 1, MAX_PREFILL_CHUNK)
        check_range("the number of sequences", self.slots, 1, MAX_SLOTS)
        if self.kv_capacity and self.max_context and self.kv_capacity < self.max_context:
            raise NinferError(f"kv-capacity ({self.kv_capacity:,}) must be at least max-context ({self.max_context:,})")

    @classmethod
    def of(cls, **options: Any) -> "RuntimeOptions":
        """Like the constructor, but the fields of `placement` and `numerics` may be named directly."""
        return cls().updated(**options)

    def updated(self, **options: Any) -> "RuntimeOptions":
        for name in ("placement", "numerics"):
            group = options.get(name, getattr(self, name))
            options[name] = replace(group, **{f.name: options.pop(f.name) for f in fields(group) if f.name in options})
        return replace(self, **options)

    @property
    def mmproj(self) -> Path | None:
        return self.vision.mmproj if self.vision else None

    @property
    def max_slots(self) -> int:
        return self.slots or MAX_DEFAULT_SLOTS

    def yarn(self, native_context: int) -> Yarn | None:
        factor = self.numerics.rope_yarn_factor
        if factor == 1 and self.numerics.rope_yarn and self.max_context:
            factor = self.max_context / native_context
        return Yarn(factor, native_context) if factor > 1 else None

    def reach(self, native_context: int) -> int:
        """Return the longest context that the model supports, with YaRN if it is on."""
        yarn = self.yarn(native_context)
        return round(yarn.factor * native_context) if yarn else native_context


def served_kv_dtype(name: str) -> str:
    if name in KV_STAND_INS:
        log.info("the KV format %s is served by %s, which is as accurate", name, KV_STAND_INS[name])
    return KV_STAND_INS.get(name, name)
