"""The `Backend` that runs our kernels: a pipeline of stages, one for each device, and a head on the last."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.progress import Progress
from ninfer_cli.gpu.device import NULL, Bytes, Device
from ninfer_cli.ops.backend import Baseline, MemoryPlan, Model, Residency, Scores, StageLayers, Tower
from ninfer_cli.ops.batch import Batch, Logprobs, Sampling, Span
from ninfer_cli.ops.config import BackendConfig
from ninfer_cli.ops.cuda.drafting import CudaDraftOps
from ninfer_cli.ops.cuda.gemm.launch import Hidden
from ninfer_cli.ops.cuda.gemm.smoothing import sample_span
from ninfer_cli.ops.cuda.head import OutputHead
from ninfer_cli.ops.cuda.offload.offloader import CudaOffloader
from ninfer_cli.ops.cuda.runtime.dispatch import DispatchTable
from ninfer_cli.ops.cuda.runtime.inputs import Inputs, PassShape
from ninfer_cli.ops.cuda.runtime.staging import ROW_SCORE
from ninfer_cli.ops.cuda.sampling import read_accepted, upcoming_of
from ninfer_cli.ops.cuda.scoring import ScoredRows, read_scores
from ninfer_cli.ops.cuda.stage import Stage, StageDevice, reserve_snapshot_pages
from ninfer_cli.ops.cuda.vision import CudaTower
from ninfer_cli.ops.drafting import Drafter
from ninfer_cli.ops.protocol import Floats
from ninfer_cli.ops.readout import ReadoutResult
from ninfer_cli.ops.stale_bytes import clear_stale
from ninfer_cli.ops.vision import TowerWeights


class CudaBackend:
    """All stages have the same page and slot numbers. The last one's link returns sampled tokens to the first."""

    def __init__(self, devices: Sequence[StageDevice], config: BackendConfig, graphs: bool = True) -> None:
        self.stages = [Stage(own, then.device, config, graphs) for own, then in pairwise([*devices, devices[0]])]
        self._last = self.stages[-1]
        self.ops, self.draft_ops = self._last.ops, CudaDraftOps(self._last.ops)
        self.earlier = [
            StageLayers(stage.ops, own.layers) for stage, own in zip(self.stages, devices[:-1], strict=False)
        ]
        shares = " + ".join(f"{own.device.card.name} ({own.layers} layers)" for own in devices)
        self.description = shares if self.earlier else self._last.device.card.name
        self._offloader = CudaOffloader([stage.ops for stage in self.stages], self._memory)
        self.offloader = None if any(own.device.card.integrated for own in devices) else self._offloader
        self._snapshot_pages = 0
        self._verified_rows: dict[int, int] = {}
        """The first row of each slot's span in the latest verifying pass."""

    @classmethod
    def on(
        cls, device: Device, config: BackendConfig, graphs: bool = True, table: DispatchTable | None = None
    ) -> "CudaBackend":
        return cls([StageDevice(device, table=table)], config, graphs)

    @property
    def score_rows(self) -> int:
        return self.head.scorer.slice_rows

    def plan(self, model: Model, drafter: Drafter | None = None) -> MemoryPlan:
        self._last.adopt(model)
        for later, stage in pairwise(reversed(self.stages)):
            assert later.model.earlier is not None
            stage.adopt(later.model.earlier)
        self.head = OutputHead(self._last, drafter)
        with ExitStack() as dry_runs:
            for stage in self.stages:
                dry_runs.enter_context(stage.workspace.dry_run())
            self.head.dry_run(self._dry_run_earlier)
        if self.earlier:
            self._last.link.reserve([upcoming_of(self._last.workspace)])
            self._snapshot_pages = reserve_snapshot_pages([stage.workspace for stage in self.stages])
        return self._memory()

    def page_pieces(self) -> list[int]:
        return [stage.workspace.page_bytes for stage in self.stages]

    def tower(self, weights: TowerWeights, max_tokens: int, residency: Residency = Residency.DEVICE) -> Tower:
        return CudaTower(self.stages[0].workspace, weights, max_tokens, residency)

    def start(self, pages: int, progress: Progress, host_pages: int = 0) -> None:
        for stage in self.stages:
            stage.start(pages, progress, host_pages)
        self.head.start()
        self._offloader.start()
        self._find_smoothing()

    def open_slot(self, slot: int, sampling: Sampling, sampled: Sequence[int] = (), tokens: Sequence[int] = ()) -> None:
        self._last.staging.samplings[slot] = sampling
        self.head.sampler.open_slot(slot, sampling, sampled, tokens)

    def submit(self, batch: Batch, constrain: Callable[[], Batch] | None = None) -> Callable[[], list[int]]:
        shape = PassShape.of(batch)
        return self._offloader.submit(shape.tokens, partial(self._submit, batch, shape, constrain))

    def verify(self, batch: Batch, constrain: Callable[[], Batch] | None = None) -> Callable[[], list[list[int]]]:
        shape = PassShape.of(batch, verifies=True)
        self._verified_rows = {span.slot: index * shape.longest for index, span in enumerate(batch)}
        if constrain:
            self.head.fetch_drafts()
        read = self.head.sample(*self._queue_earlier(batch, shape), constrain)
        return lambda: read_accepted(read(), shape.longest)

    def submit_constrained(
        self, batch: Batch, constrain: Callable[[], Batch], verifies: bool
    ) -> Callable[[], list[Any]]:
        return self.verify(batch, constrain) if verifies else self.submit(batch, constrain)

    def commit(self, counts: Mapping[int, int]) -> None:
        commits = [(slot, self._verified_rows.pop(slot), count) for slot, count in counts.items()]
        for stage in self.stages:
            stage.committer.commit(stage.staging, commits)

    def logprobs(self) -> Callable[[], list[Logprobs | None]]:
        return self.head.logprobs()

    def readouts(self) -> Callable[[], list[ReadoutResult]]:
        return self.head.readouts()

    def draft(self, count: int) -> None:
        self.head.draft(count)

    def skip_drafter(self, batch: Batch) -> None:
        self.head.skip_drafter(batch)

    def first_drafts(self, slots: Sequence[int]) -> Callable[[], list[int]]:
        return self.head.first_drafts(slots)

    def read_drafts(self, slot: int) -> list[int]:
        return self.head.read_drafts(slot)

    def logits(self, batch: Batch) -> Floats:
        hidden = self._last.forward(*self._queue_earlier(batch, PassShape.of(batch)))
        logits = self.ops.hidden_logits(hidden, self._last.model.head)
        self._last.staging.receive(NULL, 0)()
        return logits

    def score(self, span: Span, targets: Sequence[int], baseline: Baseline | None = None) -> Callable[[], Scores]:
        if baseline is None:
            self.head.scorer.score(self._scored_rows(span, targets))
            read = self._receive_scores(len(targets))
            return lambda: read_scores(read())
        other = baseline.backend
        assert isinstance(other, CudaBackend)
        baseline_rows = other._scored_rows(baseline.span, targets)
        other.head.scorer.wait()  # Kernel configs assume that their pass has the whole GPU.
        self.head.scorer.compare(self._scored_rows(span, targets), other.head.scorer, baseline_rows)
        read, read_baseline = self._receive_scores(len(targets)), other._receive_scores(len(targets))
        return lambda: read_scores(read(), read_baseline())

    def copy_pages(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        for stage in self.stages:
            stage.copier.copy_pages(sources, targets)

    def save_state(self, slot: int, pages: Sequence[int]) -> None:
        for stage in self.stages:
            stage.save_state(slot, pages)

    def load_state(self, slot: int, pages: Sequence[int]) -> None:
        for stage in self.stages:
            stage.load_state(slot, pages)

    def host_page(self, page: int) -> Sequence[Bytes]:
        return [stage.copier.host_page(page) for stage in self.stages]

    def clear_stale_kv(self, page: int, tokens: int) -> None:
        for stage in self.stages:
            clear_stale([stage.copier.host_page(page)], stage.workspace.page_regions, tokens)

    def clear_stale_state(self, page: int, index: int, length: int) -> None:
        for stage in self.stages:
            clear_stale([stage.copier.host_page(page)], stage.workspace.state_regions, length, index)

    def mark(self) -> Callable[[], None]:
        marks = [stage.device.mark() for stage in self.stages]

        def wait() -> None:
            for mark in marks:
                mark()

        return wait

    def close(self) -> None:
        for stage in self.stages[1:]:  # A stage may still be reading the pinned memory of the one before.
            with suppress(NinferError):
                stage.device.mark()()
        for stage in self.stages:
            stage.close()

    def _find_smoothing(self) -> None:
        smoothings = [stage.ops.gemms.smoothing for stage in self.stages]
        if not any(smoothing.is_used for smoothing in smoothings):
            return
        batch = [sample_span(self._last.workspace.config)]
        with ExitStack() as observing:
            for smoothing in smoothings:
                observing.enter_context(smoothing.observing())
            self._last.forward(*self._queue_earlier(batch, PassShape.of(batch)))
        self._last.staging.receive(NULL, 0)()

    def _memory(self) -> MemoryPlan:
        if not self.earlier:
            return self._last.workspace.memory
        by_gpu: dict[Hashable, list[MemoryPlan]] = {}
        for stage in self.stages:
            by_gpu.setdefault(stage.gpu, []).append(stage.workspace.memory)
        parts = tuple(replace(MemoryPlan.total(plans), free=plans[0].free) for plans in by_gpu.values())
        return replace(MemoryPlan.total(parts), parts=parts, min_snapshot_pages=self._snapshot_pages)

    def _submit(self, batch: Batch, shape: PassShape, constrain: Callable[[], Batch] | None) -> Callable[[], list[int]]:
        read = self.head.sample(*self._queue_earlier(batch, shape), constrain)
        if shape.samples or not self.earlier:
            return read
        # A prefill chunk counts as done once it has left the first stage, so that successive chunks fill the pipeline.
        left_first_stage = self.stages[0].device.mark()

        def wait() -> list[int]:
            left_first_stage()
            return []

        return wait

    def _queue_earlier(
        self, batch: Batch, shape: PassShape, targets: Sequence[int] = ()
    ) -> tuple[Inputs, Hidden | None]:
        """Upload a pass's inputs and queue it on all stages but the last. Returns the arguments of its `forward`."""
        inputs = self._last.send(batch, shape, targets)
        if self.earlier and any(min(span.tokens) < 0 for span in batch):
            self._last.link.carry([upcoming_of(self._last.workspace)], [self.stages[0].ops.upcoming])
        sent = {stage: stage.send(batch, shape) for stage in reversed(self.stages[:-1])}
        arrived = None
        for stage, receiver in pairwise(self.stages):
            hidden: Hidden = stage.run(shape, partial(stage.forward, sent[stage], arrived), inputs.replayable)
            stage.staging.receive(NULL, 0)
            arrived = stage.hand_to(receiver, hidden)
        return inputs, arrived

    def _dry_run_earlier(self, shape: PassShape) -> Hidden | None:
        arrived = None
        for stage, receiver in pairwise(self.stages):
            arrived = stage.hand_to(receiver, stage.forward(Inputs.at(NULL, shape), arrived))
        return arrived

    def _scored_rows(self, span: Span, targets: Sequence[int]) -> ScoredRows:
        inputs, arrived = self._queue_earlier([span], PassShape.of([span], len(targets)), targets)
        hidden = self._last.forward(inputs, arrived)
        return ScoredRows(hidden.rows(len(span.tokens) - len(targets), len(targets)), inputs.targets)

    def _receive_scores(self, count: int) -> Callable[[], Bytes]:
        return self._last.staging.receive_bytes(self.head.scorer.results, count * ROW_SCORE.itemsize)
