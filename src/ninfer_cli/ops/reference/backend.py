"""The `Backend` protocol in fp32. A pass runs as soon as it is submitted."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ninfer_cli.artifact.parameter import Parameter, Part
from ninfer_cli.base.progress import Progress
from ninfer_cli.ops.batch import LAST_SAMPLED, NOT_FINITE, Batch, Limits, Odds, Sampling, Span
from ninfer_cli.ops.protocol import Attention, Baseline, DeltaNet, Floats, MemoryPlan, Model, Scores
from ninfer_cli.ops.reference.attention import AttentionLayer
from ninfer_cli.ops.reference.delta import DeltaLayer
from ninfer_cli.ops.reference.functions import FLOAT_BYTES, rms_norm, sigmoid, silu, span_rows
from ninfer_cli.ops.reference.host_memory import free_host_bytes
from ninfer_cli.ops.reference.sampling import draw, odds
from ninfer_cli.ops.reference.scoring import score_row

LIVE_ACTIVATIONS = 4
"""About how many arrays of the widest projection's size NumPy's temporaries add up to."""


class Weight:
    """A parameter, and once the backend has started its decoded values."""

    values: Floats

    def __init__(self, parameter: Parameter) -> None:
        self.parameter = parameter
        self.size = math.prod(parameter.shape) * FLOAT_BYTES


Matrix = tuple[Weight, ...]


@dataclass(frozen=True)
class Norm:
    factor: Floats
    eps: float


@dataclass(frozen=True)
class Hidden:
    residual: Floats
    normed: Floats

    @classmethod
    def of(cls, residual: Floats, norm: Norm) -> "Hidden":
        return cls(residual, rms_norm(residual, norm.factor, norm.eps))


class Sampler:
    """What a slot remembers of its draws."""

    def __init__(self, sampling: Sampling, public_tokens: int, drawn: Sequence[int]) -> None:
        self.sampling = sampling
        self.counts = np.bincount(np.array(drawn, int), minlength=public_tokens)
        self.last = 0

    def draw(self, logits: Floats, span: Span) -> tuple[int, Odds | None]:
        mask = span.masks[0] if span.masks else None
        token = draw(logits, self.counts, self.sampling, span.start + len(span.tokens), mask)
        if token == NOT_FINITE:
            return token, None
        own = None if self.sampling.top_logprobs is None else odds(logits, self.counts, self.sampling, token, mask)
        self.counts[token] += 1
        self.last = token
        return token, own


class ReferenceBackend:
    """Rows are plain [tokens, width] arrays."""

    description = "CPU (NumPy reference)"
    score_rows = 128
    _model: Model

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._weights: dict[tuple[tuple[int, ...], tuple[Part, ...]], Weight] = {}
        self._widest = 0
        self._attention_layers: list[AttentionLayer] = []
        self._delta_layers: list[DeltaLayer] = []
        self._samplers: dict[int, Sampler] = {}
        self._odds: list[Odds | None] = []

    def matrix(self, *parameters: Parameter) -> Matrix:
        self._widest = max(self._widest, sum(parameter.shape[0] for parameter in parameters))
        return tuple(self._weights.setdefault((each.shape, each.parts), Weight(each)) for each in parameters)

    def gated_matrix(self, gate: Parameter, up: Parameter) -> Matrix:
        return self.matrix(gate, up)

    def norm(self, factor: Floats, eps: float) -> Norm:
        return Norm(factor, eps)

    def attention_layer(self, attention: Attention) -> AttentionLayer:
        self._attention_layers.append(AttentionLayer(attention, kv_dtype=self._limits.kv_dtype))
        return self._attention_layers[-1]

    def delta_layer(self, delta: DeltaNet) -> DeltaLayer:
        self._delta_layers.append(DeltaLayer(delta))
        return self._delta_layers[-1]

    def embed(self, batch: Batch, table: Matrix, norm: Norm) -> Hidden:
        ids = [
            self._samplers[span.slot].last if token == LAST_SAMPLED else token
            for span in batch
            for token in span.tokens
        ]
        return Hidden.of(table[0].values[ids], norm)

    def project(self, hidden: Hidden, matrix: Matrix) -> Sequence[Floats]:
        return [hidden.normed @ weight.values.T for weight in matrix]

    def swiglu(self, hidden: Hidden, matrix: Matrix) -> Floats:
        gate, up = self.project(hidden, matrix)
        return silu(gate) * up

    def add_projection(self, hidden: Hidden, rows: Floats, matrix: Matrix, norm: Norm) -> Hidden:
        return Hidden.of(hidden.residual + rows @ matrix[0].values.T, norm)

    def attend(
        self, batch: Batch, layer: AttentionLayer, query: Floats, key: Floats, value: Floats, gate: Floats | None
    ) -> Floats:
        attended = np.concatenate([layer.attend(span, query[at], key[at], value[at]) for span, at in span_rows(batch)])
        return attended if gate is None else attended * sigmoid(gate)

    def delta(
        self,
        batch: Batch,
        layer: DeltaLayer,
        query: Floats,
        key: Floats,
        value: Floats,
        z: Floats,
        a: Floats,
        b: Floats,
    ) -> Floats:
        channels = np.concatenate([query, key, value], axis=1)
        return np.concatenate([layer.advance(span, channels[at], z[at], a[at], b[at]) for span, at in span_rows(batch)])

    def plan(self, model: Model) -> MemoryPlan:
        self._model = model
        return MemoryPlan(
            weights=sum(weight.size for weight in self._weights.values()),
            state=self._limits.slots * sum(layer.slot_bytes for layer in self._delta_layers),
            scratch=LIVE_ACTIVATIONS * self._limits.pass_tokens * self._widest * FLOAT_BYTES,
            page=sum(layer.page_bytes for layer in self._attention_layers),
            free=free_host_bytes(),
        )

    def start(self, pages: int, progress: Progress, host_pages: int = 0) -> None:
        self._allocate(pages + host_pages, self._limits.slots)
        done, total = 0, sum(weight.size for weight in self._weights.values())
        for weight in self._weights.values():
            progress("decoding weights", done, total, "B")
            weight.values = weight.parameter.decode()
            done += weight.size
        progress("decoding weights", total, total, "B")

    def open_slot(self, slot: int, sampling: Sampling, drawn: Sequence[int] = ()) -> None:
        self._samplers[slot] = Sampler(sampling, self._limits.public_tokens, drawn)

    def copy_pages(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        for source, target in zip(sources, targets, strict=True):
            _pour(self._page_parts([source]), self._page_parts([target]))

    def save_state(self, slot: int, pages: Sequence[int]) -> None:
        _pour(self._state_parts(slot), self._page_parts(pages))

    def load_state(self, slot: int, pages: Sequence[int]) -> None:
        _pour(self._page_parts(pages), self._state_parts(slot))

    def submit(self, batch: Batch) -> Callable[[], list[int]]:
        drawing = [(span, rows.stop - 1) for span, rows in span_rows(batch) if span.sample]
        logits = self._run(batch, [row for _, row in drawing])
        draws = [self._samplers[span.slot].draw(row, span) for (span, _), row in zip(drawing, logits, strict=True)]
        self._odds = [own for _, own in draws]
        return [token for token, _ in draws].copy

    def odds(self) -> Callable[[], list[Odds | None]]:
        return self._odds.copy

    def logits(self, batch: Batch) -> Floats:
        return self._run(batch, slice(None))

    def score(self, span: Span, targets: Sequence[int], baseline: Baseline | None = None) -> Callable[[], Scores]:
        with np.errstate(all="ignore"):  # A NaN shows in the scores.
            own = self._last_logits(span, len(targets))
            if baseline is None:
                rows = [score_row(*row) for row in zip(own, targets, strict=True)]
            else:
                assert isinstance(baseline.backend, ReferenceBackend)
                theirs = baseline.backend._last_logits(baseline.span, len(targets))
                rows = [score_row(*row) for row in zip(own, targets, theirs, strict=True)]
        scores = Scores.joined(rows)
        return lambda: scores

    def close(self) -> None:
        self._allocate(0, 0)
        for weight in self._weights.values():
            weight.values = np.empty(0, np.float32)

    def _allocate(self, pages: int, slots: int) -> None:
        for attention in self._attention_layers:
            attention.allocate(pages)
        for delta in self._delta_layers:
            delta.allocate(slots)

    def _page_parts(self, pages: Sequence[int]) -> list[Floats]:
        return [part[page] for page in pages for layer in self._attention_layers for part in (layer.keys, layer.values)]

    def _state_parts(self, slot: int) -> list[Floats]:
        return [part[slot] for layer in self._delta_layers for part in (layer.states, layer.histories)]

    def _last_logits(self, span: Span, count: int) -> Iterator[Floats]:
        """Run a pass now, and give the public logits of its last rows as they are asked for."""
        hidden: Hidden = self._model.forward([span])
        head = self._model.head[0].values[: self._limits.public_tokens]
        firsts = range(len(span.tokens) - count, len(span.tokens), self.score_rows)
        return (row for first in firsts for row in hidden.normed[first : first + self.score_rows] @ head.T)

    def _run(self, batch: Batch, rows: list[int] | slice) -> Floats:
        """The logits of some of a pass's rows."""
        with np.errstate(all="ignore"):  # A NaN is reported where it is sampled.
            hidden: Hidden = self._model.forward(batch)
            head: Matrix = self._model.head
            return hidden.normed[rows] @ head[0].values.T


def _pour(sources: Sequence[Floats], targets: Sequence[Floats]) -> None:
    """Copy values in order, as far as both lists reach."""
    values = np.concatenate([np.empty(0, np.float32), *(source.reshape(-1) for source in sources)])
    for target in targets:
        part, values = values[: target.size], values[target.size :]
        target.reshape(-1)[: part.size] = part
