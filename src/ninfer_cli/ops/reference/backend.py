"""The `Backend` protocol in fp32. A pass runs as soon as it is submitted."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.base.memory import free_host_bytes
from ninfer_cli.base.progress import Progress
from ninfer_cli.ops.backend import Baseline, MemoryPlan, Model, Residency, Scores, Tower
from ninfer_cli.ops.batch import LAST_SAMPLED, PAGE_TOKENS, Batch, Logprobs, Sampling, Span
from ninfer_cli.ops.config import BackendConfig
from ninfer_cli.ops.drafting import Drafter
from ninfer_cli.ops.protocol import Floats
from ninfer_cli.ops.reference.drafting import ReferenceDraftOps, SampledSpan
from ninfer_cli.ops.reference.functions import FLOAT_BYTES, span_rows
from ninfer_cli.ops.reference.ops import Hidden, Matrix
from ninfer_cli.ops.reference.sampler import Sampler
from ninfer_cli.ops.reference.scoring import score_row
from ninfer_cli.ops.reference.vision import ReferenceTower
from ninfer_cli.ops.stale_bytes import Region, clear_stale
from ninfer_cli.ops.vision import TowerWeights

__all__ = ["Matrix", "ReferenceBackend"]

LIVE_ACTIVATIONS = 4
"""About how many arrays of the widest projection's size NumPy's temporaries add up to."""


class ReferenceBackend(ReferenceDraftOps):
    description = "CPU (NumPy reference)"
    score_rows = 128
    earlier = ()
    _model: Model
    _drafter: Drafter | None
    _stream: Hidden
    """The latest pass's, after its last layer."""

    def __init__(self, config: BackendConfig) -> None:
        super().__init__(config)
        self._logprobs: list[Logprobs | None] = []
        self._taken_in: list[Span] = []
        """The latest pass as a drafter sees it: what a span drew last follows its last accepted token."""

    def plan(self, model: Model, drafter: Drafter | None = None) -> MemoryPlan:
        self._model, self._drafter = model, drafter
        rings = sum(layer.slot_bytes for layer in self._attention_layers)
        return MemoryPlan(
            weights=sum(weight.size for weight in self._weights.values()),
            state=self._config.slots * (rings + sum(layer.slot_bytes for layer in self._delta_layers)),
            scratch=LIVE_ACTIVATIONS * self._config.pass_tokens * self._widest * FLOAT_BYTES,
            page=sum(layer.page_bytes for layer in self._attention_layers),
            free=free_host_bytes(),
        )

    def tower(self, weights: TowerWeights, max_tokens: int, residency: Residency = Residency.DEVICE) -> Tower:
        return ReferenceTower(weights)

    def start(self, pages: int, progress: Progress, host_pages: int = 0) -> None:
        self._allocate(pages + host_pages, self._config.slots)
        done, total = 0, sum(weight.size for weight in self._weights.values())
        for weight in self._weights.values():
            progress("decoding weights", done, total, "B")
            weight.values = weight.parameter.decode()
            done += weight.size
        progress("decoding weights", total, total, "B")

    def open_slot(self, slot: int, sampling: Sampling, sampled: Sequence[int] = ()) -> None:
        self._samplers[slot] = Sampler(sampling, self._config.tokenizer_size, sampled)

    def copy_pages(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        for source, target in zip(sources, targets, strict=True):
            _pour(self._page_parts([source]), self._page_parts([target]))

    def save_state(self, slot: int, pages: Sequence[int]) -> None:
        _pour(self._state_parts(slot), self._page_parts(pages))

    def load_state(self, slot: int, pages: Sequence[int]) -> None:
        _pour(self._page_parts(pages), self._state_parts(slot))

    def host_page(self, page: int) -> Sequence[NDArray[np.uint8]]:
        return [part.reshape(-1).view(np.uint8) for part in self._page_parts([page])]

    def clear_stale_kv(self, page: int, tokens: int) -> None:
        pieces = self.host_page(page)
        clear_stale(pieces, [Region(piece.size, PAGE_TOKENS, PAGE_TOKENS) for piece in pieces], tokens)

    def clear_stale_state(self, page: int, index: int, length: int) -> None:
        regions = [Region(layer.slot_bytes) for layer in self._delta_layers]
        for layer in self._attention_layers:
            if window := layer.attention.window:
                regions += [Region(ring[0].nbytes, len(ring[0]), window) for ring in (layer.keys, layer.values)]
        clear_stale(self.host_page(page), regions, length, index)

    def mark(self) -> Callable[[], None]:
        return lambda: None

    def submit(self, batch: Batch) -> Callable[[], list[int]]:
        self._taken_in = [replace(span, following=LAST_SAMPLED) if span.sample else span for span in batch]
        self._sampled = [
            SampledSpan(span, span.start + len(span.tokens), rows.stop - 1)
            for span, rows in span_rows(batch)
            if span.sample
        ]
        logits = self._run(batch, [sampled.row for sampled in self._sampled])
        samples = [
            self._samplers[sampled.span.slot].sample(row, sampled.span)
            for sampled, row in zip(self._sampled, logits, strict=True)
        ]
        self._logprobs = [own for _, own in samples]
        return [token for token, _ in samples].copy

    def verify(self, batch: Batch) -> Callable[[], list[list[int]]]:
        logits, results = self._run(batch, slice(None), verifying=True), []
        self._taken_in, self._sampled, self._logprobs = [], [], []
        for span, rows in span_rows(batch):
            ids = self._ids(span.slot, span.tokens)
            tokens, logprobs = self._samplers[span.slot].verify(logits[rows], span, ids)
            kept = len(tokens)
            ids[kept:] = [LAST_SAMPLED] * (len(ids) - kept)
            self._taken_in.append(replace(span, tokens=ids, following=LAST_SAMPLED))
            self._sampled.append(SampledSpan(span, span.start + kept, rows.start + kept - 1))
            self._logprobs += logprobs
            results.append(tokens)
        return lambda: [list(tokens) for tokens in results]

    def commit(self, counts: Mapping[int, int]) -> None:
        with np.errstate(all="ignore"):
            for layer in self._delta_layers:
                for slot, count in counts.items():
                    layer.commit(slot, count)

    def logprobs(self) -> Callable[[], list[Logprobs | None]]:
        return self._logprobs.copy

    def draft(self, count: int) -> None:
        assert self._drafter is not None
        with np.errstate(all="ignore"):
            self._drafter.draft(self._taken_in, self._stream, count if self._sampled else 0)

    def read_drafts(self, slot: int) -> list[int]:
        return [draft.token for draft in self._samplers[slot].drafts.values()][: self._config.drafts]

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
            attention.allocate(pages if attention.paged else slots)
        for delta in self._delta_layers:
            delta.allocate(slots)

    def _page_parts(self, pages: Sequence[int]) -> list[Floats]:
        parts = self._caches(paged=True)
        return [part[page] for page in pages for part in parts]

    def _state_parts(self, slot: int) -> list[Floats]:
        recurrent = [part for layer in self._delta_layers for part in (layer.states, layer.histories)]
        return [part[slot] for part in recurrent + self._caches(paged=False)]

    def _caches(self, paged: bool) -> list[Floats]:
        return [part for layer in self._attention_layers if layer.paged == paged for part in (layer.keys, layer.values)]

    def _last_logits(self, span: Span, count: int) -> Iterator[Floats]:
        """Run a pass now, and give the public logits of its last rows as they are asked for."""
        normed = self._forward([span]).normed
        head = self._model.head[0].values[: self._config.tokenizer_size]
        firsts = range(len(span.tokens) - count, len(span.tokens), self.score_rows)
        return (row for first in firsts for row in normed[first : first + self.score_rows] @ head.T)

    def _run(self, batch: Batch, rows: list[int] | slice, verifying: bool = False) -> Floats:
        """The logits of some of a pass's rows."""
        with np.errstate(all="ignore"):  # A NaN is reported where it is sampled.
            head: Matrix = self._model.head
            return self._forward(batch, verifying).normed[rows] @ head[0].values.T

    def _forward(self, batch: Batch, verifying: bool = False) -> Hidden:
        self._verifying = verifying
        hidden: Hidden = self._model.forward(batch)
        self._stream = hidden
        return hidden


def _pour(sources: Sequence[Floats], targets: Sequence[Floats]) -> None:
    """Copy values in order, as far as both lists reach."""
    values = np.concatenate([np.empty(0, np.float32), *(source.reshape(-1) for source in sources)])
    for target in targets:
        part, values = values[: target.size], values[target.size :]
        target.reshape(-1)[: part.size] = part
