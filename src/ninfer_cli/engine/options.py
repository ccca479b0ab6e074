"""The settings of a runtime."""

from dataclasses import dataclass

from ninfer_cli.base.errors import NinferError

BACKENDS = ("auto", "cuda", "cpu")
MAX_CONTEXT = 2**24
"""Positions are rotated in fp32, which counts exactly up to here."""
MAX_PREFILL_CHUNK = 2**15
MAX_SLOTS = 256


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
    slots: int = 1
    """Sequences that run together."""
    cuda_graph: bool = True

    def __post_init__(self) -> None:
        if self.backend not in BACKENDS:
            raise NinferError(f"there is no backend {self.backend!r}; choose one of {', '.join(BACKENDS)}")
        _check_range("device", self.device, 0)
        _check_range("max-context", self.max_context, 1, MAX_CONTEXT)
        _check_range("kv-capacity", self.kv_capacity, 1)
        _check_range("kv-headroom-mib", self.kv_headroom_mib, 0)
        _check_range("prefill-chunk", self.prefill_chunk, 1, MAX_PREFILL_CHUNK)
        _check_range("the number of sequences", self.slots, 1, MAX_SLOTS)
        if self.kv_capacity and self.max_context and self.kv_capacity < self.max_context:
            raise NinferError(f"kv-capacity ({self.kv_capacity:,}) must be at least max-context ({self.max_context:,})")


def _check_range(name: str, value: int | None, least: int, most: int | None = None) -> None:
    if value is not None and (not isinstance(value, int) or value < least or (most is not None and value > most)):
        wanted = f"from {least} up" if most is None else f"from {least} to {most:,}"
        raise NinferError(f"{name} must be a whole number {wanted}, not {value!r}")
