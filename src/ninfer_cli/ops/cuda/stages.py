"""A backend whose layers are spread over a pipeline of devices.

The last stage is the backend itself: it has the head, the sampler and any drafter. Each earlier one runs its own graph,
and hands on the stream exactly as the next layer would have found it. So stages change no bit of a result.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from ninfer_cli.artifact.quant.formats import round_up
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.progress import Progress
from ninfer_cli.gpu.device import NULL, Bytes, Device
from ninfer_cli.ops.backend import MemoryPlan, Model, Residency, StageLayers, Tower
from ninfer_cli.ops.batch import Batch, has_images
from ninfer_cli.ops.config import BackendConfig
from ninfer_cli.ops.cuda.backend import CudaBackend
from ninfer_cli.ops.cuda.gemm.launch import Hidden
from ninfer_cli.ops.cuda.layers import CudaLayers
from ninfer_cli.ops.cuda.runtime.dispatch import DispatchTable
from ninfer_cli.ops.cuda.runtime.inputs import PassShape
from ninfer_cli.ops.cuda.runtime.link import Link
from ninfer_cli.ops.cuda.runtime.scratch import Scratch
from ninfer_cli.ops.cuda.runtime.workspace import ALIGNMENT, BF16_BYTES, FP32_BYTES, Buffer, Rows, Workspace, ceil_div
from ninfer_cli.ops.cuda.sampling import upcoming_of
from ninfer_cli.ops.cuda.weights.layout import TILE_ROWS
from ninfer_cli.ops.drafting import Drafter
from ninfer_cli.ops.stale_bytes import Region
from ninfer_cli.ops.vision import TowerWeights


class StageDevice(NamedTuple):
    """Where a stage runs."""

    device: Device
    layers: int
    gpu: Hashable
    """Stages with the same one share its memory."""
    table: DispatchTable | None = None


class _Stage(CudaLayers):
    """Any but the last."""

    def __init__(
        self, place: StageDevice, config: BackendConfig, graphs: bool, earlier: "_Stage | None", later: Device
    ) -> None:
        super().__init__(place.device, config, graphs, place.table)
        self.link = Link(place.device, later)
        self._earlier = earlier

    def hand_to(self, receiver: Workspace, model: Model, batch: Batch, shape: PassShape) -> Hidden:
        """Queue the pass as far as here. Returns the stream as `model`, the receiver's layers, will find it."""
        if receiver.in_dry_run:
            with self.workspace.dry_run():
                hidden = self._forward((), NULL, shape, self._arrival((), shape))
        else:
            self._staging.send(batch, shape)
            launches = partial(self._forward, batch, self._staging.pointer, shape, self._arrival(batch, shape))
            hidden = self._run(shape, launches, replayable=not has_images(batch))
            self._staging.receive(NULL, 0)
        width = hidden.normed.width
        parts = {
            Scratch.RESIDUAL: (hidden.residual, width * FP32_BYTES),
            Scratch.NORMED: (hidden.normed.pointer, width * BF16_BYTES),
        }
        if hidden.squares is not None:
            parts[Scratch.SQUARES] = hidden.squares, width // TILE_ROWS * FP32_BYTES
        if self.feature_bytes:
            parts[Scratch.FEATURES] = self.workspace.scratch(Scratch.FEATURES, 0), self.feature_bytes
        sources = [Buffer(shape.tokens * size, pointer) for pointer, size in parts.values()]
        targets = {name: receiver.scratch(name, shape.tokens * size) for name, (_, size) in parts.items()}
        if receiver.in_dry_run:
            self.link.dry_run(sources)
        else:
            self.link.carry(sources, list(targets.values()))
        normed = Rows(targets[Scratch.NORMED], shape.tokens, width, width)
        return Hidden(targets[Scratch.RESIDUAL], model.input_norm, normed, targets.get(Scratch.SQUARES))

    def _arrival(self, batch: Batch, shape: PassShape) -> Hidden | None:
        if self._earlier is None:
            return None
        hidden = self._earlier.hand_to(self.workspace, self._model, batch, shape)
        self.feature_bytes = self.feature_bytes or self._earlier.feature_bytes
        return hidden


class StagedBackend(CudaBackend):
    def __init__(self, places: Sequence[StageDevice], config: BackendConfig, graphs: bool = True) -> None:
        """There are at least two places."""
        super().__init__(places[-1].device, config, graphs, places[-1].table)
        self._stages: list[_Stage] = []
        for place, later in pairwise(places):
            self._stages.append(_Stage(place, config, graphs, self._stages[-1] if self._stages else None, later.device))
        self._gpus = [place.gpu for place in places]
        self._return = Link(self.device, places[0].device)
        """Brings sampled tokens and drafts to the embedding."""
        self.earlier = [StageLayers(stage, place.layers) for stage, place in zip(self._stages, places, strict=False)]
        self.description = " + ".join(f"{place.device.card.name} ({place.layers} layers)" for place in places)

    @property
    def _all(self) -> list[CudaLayers]:
        return [*self._stages, self]

    def plan(self, model: Model, drafter: Drafter | None = None) -> MemoryPlan:
        part: Model | None = model
        for stage in reversed(self._stages):
            part = part and part.earlier
            assert part is not None
            stage.adopt(part)
        super().plan(model, drafter)
        self._return.dry_run([upcoming_of(self.workspace)])
        snapshot_pages = _give_room_for_snapshots([stage.workspace for stage in self._all])
        by_gpu: dict[Hashable, list[MemoryPlan]] = {}
        for gpu, each in zip(self._gpus, self._all, strict=True):
            by_gpu.setdefault(gpu, []).append(each.memory)
        parts = tuple(replace(MemoryPlan.total(plans), free=plans[0].free) for plans in by_gpu.values())
        return replace(MemoryPlan.total(parts), parts=parts, min_snapshot_pages=snapshot_pages)

    def tower(self, weights: TowerWeights, max_tokens: int, residency: Residency = Residency.DEVICE) -> Tower:
        return self._stages[0].tower(weights, max_tokens, residency)

    def start(self, pages: int, progress: Progress, host_pages: int = 0) -> None:
        for stage in self._stages:
            stage.start(pages, progress, host_pages)
            stage.link.start()
        super().start(pages, progress, host_pages)
        self._return.start()

    def copy_pages(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        for stage in self._all:
            CudaLayers.copy_pages(stage, sources, targets)

    def save_state(self, slot: int, pages: Sequence[int]) -> None:
        for stage in self._all:
            CudaLayers.save_state(stage, slot, pages)

    def load_state(self, slot: int, pages: Sequence[int]) -> None:
        for stage in self._all:
            CudaLayers.load_state(stage, slot, pages)

    def commit_rows(self, commits: Sequence[tuple[int, int, int]]) -> None:
        for stage in self._all:
            CudaLayers.commit_rows(stage, commits)

    def host_page(self, page: int) -> Sequence[Bytes]:
        return [piece for stage in self._all for piece in CudaLayers.host_page(stage, page)]

    def clear_stale_kv(self, page: int, tokens: int) -> None:
        for stage in self._all:
            CudaLayers.clear_stale_kv(stage, page, tokens)

    def clear_stale_state(self, page: int, index: int, length: int) -> None:
        for stage in self._all:
            CudaLayers.clear_stale_state(stage, page, index, length)

    def mark(self) -> Callable[[], None]:
        marks = [stage.device.mark() for stage in self._all]

        def wait() -> None:
            for mark in marks:
                mark()

        return wait

    def submit(self, batch: Batch) -> Callable[[], list[int]]:
        """A pass that draws nothing counts as done when it has left the first stage, so that chunks fill them all."""
        read = super().submit(batch)
        if any(span.sample for span in batch):
            return read
        left = self._stages[0].mark()

        def nothing() -> list[int]:
            left()
            return []

        return nothing

    def close(self) -> None:
        for stage in self._all:  # One stage's pinned memory may be in use by another.
            with suppress(NinferError):
                stage.device.mark()()
        for stage in self._all:
            CudaLayers.close(stage)

    def _arrival(self, batch: Batch, shape: PassShape) -> Hidden | None:
        if any(min(span.tokens) < 0 for span in batch):
            self._return.carry([upcoming_of(self.workspace)], [upcoming_of(self._stages[0].workspace).pointer])
        return self._stages[-1].hand_to(self.workspace, self._model, batch, shape)


def _give_room_for_snapshots(workspaces: Sequence[Workspace]) -> int:
    """Each stage keeps its part of a snapshot in its own part of the pages, so one without attention is given some.

    Returns the pages that a snapshot then takes.
    """
    sizes = [(each, each.state_bytes // each.config.slots) for each in workspaces]
    count = max((ceil_div(state, each.page_bytes) for each, state in sizes if each.page_bytes), default=None)
    if count is None:
        return 0
    count = max(count, ceil_div(sum(state for _, state in sizes), sum(each.page_bytes for each in workspaces)))
    for each, state in sizes:
        if state and not each.page_bytes:
            each.pages(Region(round_up(ceil_div(state, count), ALIGNMENT), reach=0))
    return count
