"""Divides a planned backend's weights between its GPUs and the host."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from ninfer_cli.base.progress import Progress
from ninfer_cli.ops.backend import MemoryPlan, Residency
from ninfer_cli.ops.cuda.offload.crossover import Crossover
from ninfer_cli.ops.cuda.ops import CudaOps
from ninfer_cli.ops.cuda.weights.layout import Matrix
from ninfer_cli.ops.offload import ExpertCounts, Offload, OffloadedBytes

Result = TypeVar("Result")


class CudaOffloader:
    """The `Offloader` of a `CudaBackend`. Every stage offloads the same shares."""

    def __init__(self, stages: Sequence[CudaOps], memory: Callable[[], MemoryPlan]) -> None:
        self._stages = stages
        self._memory = memory
        self._offload = Offload()
        self._crossover: Crossover | None = None
        self.offloaded = OffloadedBytes()
        self.streaming_seconds = 0.0

    @property
    def movable(self) -> OffloadedBytes:
        return OffloadedBytes(
            embedding=sum(table.buffer.size for table in self._tables()),
            experts=sum(ops.expert_bytes for ops in self._stages),
            streamed=sum(ops.streamer.movable_bytes for ops in self._stages),
        )

    def place(self, offload: Offload) -> MemoryPlan:
        self._offload = offload
        for table in self._tables():
            table.buffer.residency = Residency.HOST if offload.embedding else Residency.DEVICE
        self.offloaded = OffloadedBytes(embedding=self.movable.embedding if offload.embedding else 0)
        for ops in self._stages:
            ops.expert_cache.place(offload.cached_share)
            ops.streamer.place(offload.streamed_share)
            self.offloaded += ops.expert_cache.sizes + OffloadedBytes(streamed=ops.streamer.streamed_bytes)
        return self._memory()

    def pin(self, progress: Progress) -> None:
        buffers = [buffer for ops in self._stages for buffer in ops.workspace.matrices(Residency.HOST)]
        pointers = self._stages[0].device.map_weights([buffer.size for buffer in buffers], progress)
        for buffer, pointer in zip(buffers, pointers, strict=True):
            buffer.pointer, buffer.mapped = pointer, True

    def start(self) -> None:
        """Call once the weights are loaded."""
        for ops in self._stages:
            ops.expert_cache.start()
            ops.streamer.start()
        self.streaming_seconds = sum(ops.streamer.copy_seconds() for ops in self._stages)
        if self.offloaded.experts and self._offload.stream_experts_from is None:
            self._crossover = Crossover(sum(ops.expert_cache.stream_seconds() for ops in self._stages))
        self._set_crossover()

    def submit(self, tokens: int, submit: Callable[[], Callable[[], Result]]) -> Callable[[], Result]:
        """Submit a pass, from whose time the crossover is calibrated."""
        if self._crossover is None:
            return submit()
        self._set_crossover()
        return self._crossover.timed(tokens, submit)

    def expert_counts(self) -> ExpertCounts:
        return ExpertCounts(*map(sum, zip(*(ops.expert_cache.counts() for ops in self._stages), strict=True)))

    def _set_crossover(self) -> None:
        for ops in self._stages:
            ops.wide_tokens = self._crossover.tokens if self._crossover else self._offload.stream_experts_from

    def _tables(self) -> list[Matrix]:
        return [table for ops in self._stages for table in ops.gemms.looked_up - ops.gemms.multiplied]
