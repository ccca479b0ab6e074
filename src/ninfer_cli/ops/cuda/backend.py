"""The `Backend` that runs our kernels on a `Device`."""

from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np

from ninfer_cli.artifact.parameter import Parameter
from ninfer_cli.base.progress import Progress
from ninfer_cli.gpu.device import NULL, Bytes, Device, Pointer
from ninfer_cli.ops.batch import Batch, Limits, Odds, Sampling, Span
from ninfer_cli.ops.cuda import copier, matrices
from ninfer_cli.ops.cuda.attention import AttentionLayer
from ninfer_cli.ops.cuda.delta import DeltaLayer
from ninfer_cli.ops.cuda.graphs import Graphs
from ninfer_cli.ops.cuda.inputs import ROW_SCORE, Inputs, Mailbox, PassShape
from ninfer_cli.ops.cuda.loading import Loader
from ninfer_cli.ops.cuda.matrices import Matrix
from ninfer_cli.ops.cuda.projection import Hidden, Norm, Projections
from ninfer_cli.ops.cuda.projection_routes import BANDS, BLOCK_TOKENS
from ninfer_cli.ops.cuda.routes import Routes, Table
from ninfer_cli.ops.cuda.sampling import Sampler, read_odds
from ninfer_cli.ops.cuda.scoring import ScoredRows, Scorer, read_scores
from ninfer_cli.ops.cuda.workspace import Rows, Workspace
from ninfer_cli.ops.protocol import Attention, Baseline, DeltaNet, Floats, MemoryPlan, Model, Scores

LOGITS_ROWS = BLOCK_TOKENS
"""`logits` goes through the head this many rows at a time."""


class CudaBackend:
    _model: Model
    _sampler: Sampler
    _scorer: Scorer
    _loader: Loader
    _mailbox: Mailbox
    _copier: copier.Copier
    _submitted: PassShape
    _inputs: Inputs
    """Of the pass that is being launched."""

    def __init__(self, device: Device, limits: Limits, graphs: bool = True, routes: Table | None = None) -> None:
        self.device = device
        self.description = device.card.name
        self.routes = Routes(device.card, routes)
        self.workspace = Workspace(device, limits)
        self._projections = Projections(self.workspace, self.routes)
        self._graphs = Graphs(self.workspace) if graphs else None
        self._matrices: dict[Hashable, Matrix] = {}

    @property
    def score_rows(self) -> int:
        return self._scorer.slice_rows

    def matrix(self, *parameters: Parameter) -> Matrix:
        return self._keep(parameters, matrices.stack(parameters))

    def gated_matrix(self, gate: Parameter, up: Parameter) -> Matrix:
        return self._keep((gate, up), matrices.pair(gate, up))

    def norm(self, factor: Floats, eps: float) -> Norm:
        return Norm(self.workspace.constant(factor), float(eps))

    def attention_layer(self, attention: Attention) -> AttentionLayer:
        return AttentionLayer(self.workspace, self.routes, attention)

    def delta_layer(self, delta: DeltaNet) -> DeltaLayer:
        return DeltaLayer(self.workspace, self.routes, delta)

    def embed(self, batch: Batch, table: Matrix, norm: Norm) -> Hidden:
        return self._projections.embed(self._inputs, self._sampler.last_sampled, table, norm)

    def project(self, hidden: Hidden, matrix: Matrix) -> list[Rows]:
        return self._projections.project(hidden, matrix)

    def swiglu(self, hidden: Hidden, matrix: Matrix) -> Rows:
        return self._projections.swiglu(hidden, matrix)

    def add_projection(self, hidden: Hidden, rows: Rows, matrix: Matrix, norm: Norm) -> Hidden:
        return self._projections.add_projection(hidden, rows, matrix, norm)

    def attend(
        self, batch: Batch, layer: AttentionLayer, query: Rows, key: Rows, value: Rows, gate: Rows | None
    ) -> Rows:
        return layer.attend(self._inputs, query, key, value, gate)

    def delta(
        self, batch: Batch, layer: DeltaLayer, query: Rows, key: Rows, value: Rows, z: Rows, a: Rows, b: Rows
    ) -> Rows:
        return layer.advance(self._inputs, query, z, a, b)

    def plan(self, model: Model) -> MemoryPlan:
        workspace = self.workspace
        self._model = model
        self._sampler = Sampler(workspace, model.head.shape.rows)
        self._loader = Loader(list(self._matrices.values()))
        with workspace.rehearsal():
            self._staging()
            Mailbox.place(workspace)
            copier.Copier.place(workspace)
            streams = []
            for shape in self._extreme_shapes():
                hidden = self._forward((), NULL, shape)
                self._draw(hidden)
                self._sampler.weigh(self._inputs)
                self._projections.logits(hidden, model.head, 0, min(shape.tokens, LOGITS_ROWS))
                streams.append(hidden)
            # Slices of logits take the room that the layers' projections need anyway.
            self._scorer = Scorer(workspace, self._projections, model.head, workspace.room("projected"))
            for hidden in streams:
                self._scorer.rehearse(hidden)
        return MemoryPlan(
            weights=workspace.weight_bytes,
            state=workspace.state_bytes,
            scratch=workspace.scratch_bytes,
            page=workspace.page_bytes,
            free=self.device.free_bytes(),
        )

    def start(self, pages: int, progress: Progress, host_pages: int = 0) -> None:
        self.workspace.allocate(pages)
        self._mailbox = Mailbox(self.workspace)
        self.device.load([*self.workspace.kernels, *self._loader.kernels, copier.KERNEL], progress)
        self._copier = copier.Copier(self.workspace, pages, host_pages)
        self._loader.run(self.device, self._staging(), progress)

    def open_slot(self, slot: int, sampling: Sampling, drawn: Sequence[int] = ()) -> None:
        self._mailbox.samplings[slot] = sampling
        self._sampler.set_counts(slot, drawn if sampling.presence_penalty or sampling.frequency_penalty else ())

    def copy_pages(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self._copier.copy_pages(sources, targets)

    def save_state(self, slot: int, pages: Sequence[int]) -> None:
        self._copier.save_state(slot, pages)

    def load_state(self, slot: int, pages: Sequence[int]) -> None:
        self._copier.load_state(slot, pages)

    def submit(self, batch: Batch) -> Callable[[], list[int]]:
        self._submitted = shape = PassShape.of(batch)
        self._mailbox.send(batch, shape)

        def launch() -> None:
            self._draw(self._forward(batch, self._mailbox.pointer, shape))

        if self._graphs is None:
            launch()
        else:
            self._graphs.run(shape, launch)
        return self._mailbox.receive(self._sampler.results, shape.draws)

    def odds(self) -> Callable[[], list[Odds | None]]:
        inputs = Inputs.at(self._mailbox.pointer, self._submitted)
        read = self._mailbox.receive_odds(self._sampler.weigh(inputs), inputs.shape.draws)
        return lambda: read_odds(read())

    def logits(self, batch: Batch) -> Floats:
        shape, head = PassShape.of(batch), self._model.head
        self._mailbox.send(batch, shape)
        hidden = self._forward(batch, self._mailbox.pointer, shape)
        logits = np.empty((shape.tokens, head.shape.rows), np.float32)
        for first in range(0, shape.tokens, LOGITS_ROWS):
            rows = logits[first : first + LOGITS_ROWS]
            self.device.download(rows.view(np.uint8), self._projections.logits(hidden, head, first, len(rows)))
        self._mailbox.receive(NULL, 0)()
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

    def close(self) -> None:
        self.device.close()
        if self._graphs is not None:
            self._graphs.clear()

    def _keep(self, parameters: Sequence[Parameter], matrix: Matrix) -> Matrix:
        key = (matrix.shape, *((parameter.shape, parameter.parts) for parameter in parameters))
        if key not in self._matrices:
            matrix.buffer = self.workspace.weights(matrix.shape.size)
            self._matrices[key] = matrix
        return self._matrices[key]

    def _staging(self) -> Pointer:
        return self.workspace.scratch("projected", self._loader.staging_bytes)

    def _extreme_shapes(self) -> Iterator[PassShape]:
        """The largest pass of each route, as a prefill and as a decode step."""
        limits = self.workspace.limits
        for tokens in dict.fromkeys(min(width, limits.pass_tokens) for width in BANDS):
            yield PassShape(1, tokens, tokens, 1)
        for spans in dict.fromkeys(min(width, limits.slots) for width in BANDS):
            if spans > 1:
                yield PassShape(spans, spans, 1, spans, uneven=True)

    def _forward(self, batch: Batch, inputs: Pointer, shape: PassShape) -> Hidden:
        self._inputs = Inputs.at(inputs, shape)
        hidden: Hidden = self._model.forward(batch)
        return hidden

    def _scored_rows(self, span: Span, targets: Sequence[int]) -> ScoredRows:
        shape = PassShape.of([span], len(targets))
        self._mailbox.send([span], shape, targets)
        hidden = self._forward([span], self._mailbox.pointer, shape)
        return ScoredRows(hidden.rows(shape.tokens - shape.targets, shape.targets), self._inputs.targets)

    def _receive_scores(self, count: int) -> Callable[[], Bytes]:
        return self._mailbox.receive_bytes(self._scorer.results, count * ROW_SCORE.itemsize)

    def _draw(self, hidden: Hidden) -> None:
        inputs, draws = self._inputs, self._inputs.shape.draws
        if not draws:
            return
        if draws < inputs.shape.tokens:
            hidden = self._projections.select(hidden, inputs.drawn_rows, draws)
        self._sampler.draw(inputs, self._projections.logits(hidden, self._model.head, 0, draws))
