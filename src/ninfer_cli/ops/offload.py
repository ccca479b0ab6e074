"""Which of a model's weights leave the GPU for pinned host memory. No choice here changes a result."""

from dataclasses import astuple, dataclass
from typing import NamedTuple, Self


@dataclass(frozen=True)
class Offload:
    """The default keeps everything on the GPU."""

    embedding: bool = False
    """Whether the embedding is read from the host. One that is also the output head stays."""
    cached_share: float = 0.0
    """With `BackendConfig.host_experts`, the share of each layer's routed experts that the GPU caches."""
    streamed_share: float = 0.0
    """The share of the layers' other matrices that are copied to the GPU in every pass."""
    stream_experts_from: int | None = None
    """The tokens from which a pass copies all uncached experts ahead of their layers. None calibrates it."""


@dataclass(frozen=True)
class OffloadedBytes:
    """Bytes of weights in host memory, by kind."""

    embedding: int = 0
    experts: int = 0
    streamed: int = 0
    cached_experts: int = 0
    """The part of `experts` that the GPU also holds."""
    token_experts: int = 0
    """The part of `experts` that one token reads, a drafter's aside."""

    def __add__(self, other: Self) -> Self:
        return type(self)(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    @property
    def total(self) -> int:
        return self.embedding + self.experts + self.streamed


class ExpertCounts(NamedTuple):
    """Counts of the expert cache in decode steps and rounds. An expert counts once in a pass that needs it."""

    lookups: int = 0
    misses: int = 0

    @property
    def hit_rate(self) -> float | None:
        return 1 - self.misses / self.lookups if self.lookups else None

    def since(self, earlier: "ExpertCounts") -> "ExpertCounts":
        return ExpertCounts(self.lookups - earlier.lookups, self.misses - earlier.misses)
