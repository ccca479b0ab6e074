"""The `Backend` that runs our kernels on a `Device`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from ninfer_cli.base.progress import Progress
from ninfer_cli.gpu.device import NULL, Bytes, Device, Pointer, host_buffer
from ninfer_cli.ops.backend import Baseline, MemoryPlan, Model, Scores, StageLayers
from ninfer_cli.ops.batch import Batch, Logprobs, Sampling, Span, has_images
from ninfer_cli.ops.config import BackendConfig
from ninfer_cli.ops.cuda.gemm.configs.large_m import MEDIUM_TILE_M
from ninfer_cli.ops.cuda.gemm.launch import Hidden
from ninfer_cli.ops.cuda.layers import CudaLayers
from ninfer_cli.ops.cuda.runtime.dispatch import DispatchTable
from ninfer_cli.ops.cuda.runtime.dry_run import drafting_shapes, extreme_shapes, max_drafts
from ninfer_cli.ops.cuda.runtime.inputs import INT, Inputs, PassShape
from ninfer_cli.ops.cuda.runtime.scratch import Scratch
from ninfer_cli.ops.cuda.runtime.staging import ROW_SCORE
from ninfer_cli.ops.cuda.sampling import UPCOMING_BYTES, Sampler, read_accepted, read_logprobs
from ninfer_cli.ops.cuda.scoring import ScoredRows, Scorer, read_scores
from ninfer_cli.ops.cuda.weights.layout import Matrix
from ninfer_cli.ops.drafting import Drafter
from ninfer_cli.ops.protocol import Floats

LOGITS_ROWS = MEDIUM_TILE_M
"""`logits` goes through the head this many rows at a time."""


class CudaBackend(CudaLayers):
    earlier: Sequence[StageLayers] = ()
    _drafter: Drafter | None
    _scorer: Scorer
    _drafts: Bytes
    _stream: Hidden
    """What the model's latest pass ended with."""

    def __init__(
        self, device: Device, config: BackendConfig, graphs: bool = True, table: DispatchTable | None = None
    ) -> None:
        super().__init__(device, config, graphs, table)
        self.description = device.card.name
        self._verified_rows: dict[int, int] = {}
        """Where each slot's span began in the latest verifying pass."""

    @classmethod
    def on(
        cls, device: Device, config: BackendConfig, graphs: bool = True, table: DispatchTable | None = None
    ) -> "CudaBackend":
        return cls(device, config, graphs, table)

    @property
    def score_rows(self) -> int:
        return self._scorer.slice_rows

    def plan(self, model: Model, drafter: Drafter | None = None) -> MemoryPlan:
        workspace = self.workspace
        self.adopt(model)
        self._drafter = drafter
        self._sampler = Sampler(workspace, model.head.shape.rows)
        with workspace.dry_run():
            streams = [self._dry_run(shape) for shape in extreme_shapes(workspace.config)]
            if drafter is not None:
                for shape, count in drafting_shapes(workspace.config):
                    self._pass = Inputs.at(NULL, shape)
                    self._launch_drafter(streams[0].rows(0, shape.tokens), count)
            # Slices of logits take the room that the layers' projections need anyway.
            self._scorer = Scorer(workspace, self._gemms, model.head, workspace.scratch_size(Scratch.LINEAR_OUTPUT))
            for hidden in streams:
                self._scorer.dry_run(hidden)
        return self.memory

    def start(self, pages: int, progress: Progress, host_pages: int = 0) -> None:
        super().start(pages, progress, host_pages)
        self._drafts = host_buffer(self.device, (1 + self.workspace.config.drafts) * INT.size)

    def open_slot(self, slot: int, sampling: Sampling, sampled: Sequence[int] = ()) -> None:
        self._staging.samplings[slot] = sampling
        self._sampler.set_counts(slot, sampled if sampling.presence_penalty or sampling.frequency_penalty else ())

    def submit(self, batch: Batch) -> Callable[[], list[int]]:
        return self._queue(batch, PassShape.of(batch))

    def verify(self, batch: Batch) -> Callable[[], list[list[int]]]:
        shape = PassShape.of(batch, verifies=True)
        self._verified_rows = {span.slot: index * shape.longest for index, span in enumerate(batch)}
        read = self._queue(batch, shape)
        return lambda: read_accepted(read(), shape.longest)

    def commit(self, counts: Mapping[int, int]) -> None:
        self.commit_rows([(slot, self._verified_rows.pop(slot), count) for slot, count in counts.items()])

    def logprobs(self) -> Callable[[], list[Logprobs | None]]:
        read = self._staging.receive_logprobs(self._sampler.weigh(self._pass), self._pass.shape.samples)
        return lambda: read_logprobs(read())

    def draft(self, count: int) -> None:
        shape = self._pass.shape
        count = count if shape.sampling_spans else 0
        self._run((shape, count), partial(self._launch_drafter, self._stream, count))

    def read_drafts(self, slot: int) -> list[int]:
        self.device.download(self._drafts, self._sampler.upcoming + slot * UPCOMING_BYTES)
        self.device.mark()()
        drafts: list[int] = self._drafts.view(np.int32)[1:].tolist()
        return drafts

    def logits(self, batch: Batch) -> Floats:
        shape = PassShape.of(batch)
        self._staging.send(batch, shape)
        hidden = self._forward(batch, self._staging.pointer, shape, self._arrival(batch, shape))
        logits = self.hidden_logits(hidden, self._model.head)
        self._staging.receive(NULL, 0)()
        return logits

    def hidden_logits(self, hidden: Hidden, head: Matrix) -> Floats:
        """Wait for a stream's logits through any head."""
        logits = np.empty((hidden.normed.tokens, head.shape.rows), np.float32)
        for first in range(0, len(logits), LOGITS_ROWS):
            rows = logits[first : first + LOGITS_ROWS]
            self.device.download(rows.view(np.uint8), self._gemms.logits(hidden, head, first, len(rows)))
        self.device.mark()()
        return logits[:, : head.outputs[0][1]]

    def score(self, span: Span, targets: Sequence[int], baseline: Baseline | None = None) -> Callable[[], Scores]:
        if baseline is None:
            self._scorer.score(self._scored_rows(span, targets))
            read = self._receive_scores(len(targets))
            return lambda: read_scores(read())
        other = baseline.backend
        assert isinstance(other, CudaBackend)
        their_rows = other._scored_rows(baseline.span, targets)
        other._scorer.wait()  # Each pass's schedules count on having the whole GPU.
        self._scorer.compare(self._scored_rows(span, targets), other._scorer, their_rows)
        read, read_theirs = self._receive_scores(len(targets)), other._receive_scores(len(targets))
        return lambda: read_scores(read(), read_theirs())

    def _dry_run(self, shape: PassShape) -> Hidden:
        self._pass = Inputs.at(NULL, shape)
        hidden = self._launch_pass((), NULL, shape, self._arrival((), shape))
        self._sampler.weigh(self._pass)
        self._gemms.logits(hidden, self._model.head, 0, min(shape.tokens, LOGITS_ROWS))
        if self._drafter is not None:
            for count in {0, max_drafts(self.workspace.config, shape)}:
                self._launch_drafter(hidden, count)
        return hidden

    def _queue(self, batch: Batch, shape: PassShape) -> Callable[[], list[int]]:
        self._staging.send(batch, shape, judges=self._samples_drafts)
        self._pass = Inputs.at(self._staging.pointer, shape)
        launches = partial(self._launch_pass, batch, self._staging.pointer, shape, self._arrival(batch, shape))
        self._stream = self._run(shape, launches, replayable=not has_images(batch))
        return self._staging.receive(self._sampler.results, shape.samples)

    def _launch_pass(self, batch: Batch, inputs: Pointer, shape: PassShape, arrived: Hidden | None) -> Hidden:
        hidden = sampled = self._forward(batch, inputs, shape, arrived)
        if shape.samples:
            if shape.samples < shape.tokens:
                sampled = self._gemms.select(hidden, self._inputs.sampled_rows, shape.samples)
            self._sampler.sample(self._inputs, self._gemms.logits(sampled, self._model.head, 0, shape.samples))
        return hidden

    def _launch_drafter(self, hidden: Hidden, count: int) -> None:
        assert self._drafter is not None
        self._inputs = self._pass
        self._drafter.draft((), hidden, count)

    def _scored_rows(self, span: Span, targets: Sequence[int]) -> ScoredRows:
        shape = PassShape.of([span], len(targets))
        self._staging.send([span], shape, targets)
        hidden = self._forward([span], self._staging.pointer, shape, self._arrival([span], shape))
        return ScoredRows(hidden.rows(shape.tokens - shape.targets, shape.targets), self._inputs.targets)

    def _receive_scores(self, count: int) -> Callable[[], Bytes]:
        return self._staging.receive_bytes(self._scorer.results, count * ROW_SCORE.itemsize)
