"""The `Backend` protocol in fp32. A pass runs as soon as it is submitted."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.base.memory import free_host_bytes
from ninfer_cli.base.progress import Progress
from ninfer_cli.ops.backend import Baseline, MemoryPlan, Model, Residency, Scores, Tower
from ninfer_cli.ops.batch import LAST_SAMPLED, PAGE_TOKENS, Batch, Logprobs, Sampling, Span
from ninfer_cli.ops.drafting import Drafter
from ninfer_cli.ops.protocol import Floats
from ninfer_cli.ops.readout import PromptLogprobs, ReadoutResult
from ninfer_cli.ops.reference.drafting import ReferenceDraftOps
from ninfer_cli.ops.reference.functions import FLOAT_BYTES, finished, span_rows
from ninfer_cli.ops.reference.ops import Hidden, Inputs, ReferenceOps, SampledSpan
from ninfer_cli.ops.reference.sampling import Sampler, best_first
from ninfer_cli.ops.reference.vision import ReferenceTower
from ninfer_cli.ops.stale_bytes import Region, clear_stale
from ninfer_cli.ops.vision import TowerWeights

LIVE_ACTIVATIONS = 4
"""NumPy's temporaries add up to about this many arrays of the widest GEMM's output."""


class ReferenceBackend(ReferenceOps):
    """The CPU is one stage, so the backend is its own `ops`."""

    description = "CPU (NumPy reference)"
    score_rows = 128
    earlier = ()
    offloader = None
    _logprobs: list[Logprobs | None]
    _latest: tuple[Inputs, Hidden]
    """The latest pass as a drafter sees it: a span's last sampled token follows its last accepted one."""

    @property
    def ops(self) -> ReferenceOps:
        return self

    @property
    def draft_ops(self) -> ReferenceDraftOps:
        return ReferenceDraftOps(self, self._config)

    def plan(self, model: Model, drafter: Drafter | None = None) -> MemoryPlan:
        self._model, self._drafter = model, drafter
        rings = sum(layer.slot_bytes for layer in self.attention_layers)
        return MemoryPlan(
            weights=sum(weight.size for weight in self._weights.values()),
            state=self._config.slots * (rings + sum(layer.slot_bytes for layer in self._delta_layers)),
            scratch=LIVE_ACTIVATIONS * self._config.pass_tokens * self._widest * FLOAT_BYTES,
            page=sum(layer.page_bytes for layer in self.attention_layers),
            free=free_host_bytes(),
        )

    def page_pieces(self) -> list[int]:
        return [layer.page_bytes // 2 for layer in self.attention_layers if layer.paged for _ in ("keys", "values")]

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

    def open_slot(self, slot: int, sampling: Sampling, sampled: Sequence[int] = (), tokens: Sequence[int] = ()) -> None:
        self.samplers.setdefault(slot, Sampler(self._config.tokenizer_size)).open(sampling, sampled, tokens)

    def copy_pages(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        for source, target in zip(sources, targets, strict=True):
            _copy_values(self._page_parts([source]), self._page_parts([target]))

    def save_state(self, slot: int, pages: Sequence[int]) -> None:
        _copy_values(self._state_parts(slot), self._page_parts(pages))

    def load_state(self, slot: int, pages: Sequence[int]) -> None:
        _copy_values(self._page_parts(pages), self._state_parts(slot))

    def host_page(self, page: int) -> Sequence[NDArray[np.uint8]]:
        return [part.reshape(-1).view(np.uint8) for part in self._page_parts([page])]

    def clear_stale_kv(self, page: int, tokens: int) -> None:
        pieces = self.host_page(page)
        clear_stale(pieces, [Region(piece.size, PAGE_TOKENS, PAGE_TOKENS) for piece in pieces], tokens)

    def clear_stale_state(self, page: int, index: int, length: int) -> None:
        regions = [Region(layer.slot_bytes) for layer in self._delta_layers]
        for layer in self.attention_layers:
            if window := layer.attention.window:
                regions += [Region(ring[0].nbytes, len(ring[0]), window) for ring in layer.planes]
        clear_stale(self.host_page(page), regions, length, index)

    def mark(self) -> Callable[[], None]:
        return lambda: None

    def submit(self, batch: Batch) -> Callable[[], list[int]]:
        ends = [(span, span.start + len(span.tokens), rows.stop - 1) for span, rows in span_rows(batch)]
        sampled = [SampledSpan(span, position, row) for span, position, row in ends if span.sample]
        hidden, logits = self._run(Inputs(batch), [each.row for each in sampled])
        samples = [self.samplers[span.slot].sample(row, span) for (span, *_), row in zip(sampled, logits, strict=True)]
        spans = [replace(span, following=LAST_SAMPLED) if span.sample else span for span in batch]
        self._latest, self._logprobs = (Inputs(spans, sampled=sampled), hidden), [own for _, own in samples]
        return [token for token, _ in samples].copy

    def verify(self, batch: Batch) -> Callable[[], list[list[int]]]:
        hidden, logits = self._run(Inputs(batch, verifies=True), slice(None))
        results, spans, sampled, self._logprobs = [], [], [], []
        for span, rows in span_rows(batch):
            ids = self.token_ids(span.slot, span.tokens)
            tokens, logprobs = self.samplers[span.slot].verify(logits[rows], span, ids)
            kept = len(tokens)
            ids[kept:] = [LAST_SAMPLED] * (len(ids) - kept)
            spans.append(replace(span, tokens=ids, following=LAST_SAMPLED))
            sampled.append(SampledSpan(span, span.start + kept, rows.start + kept - 1))
            self._logprobs += logprobs
            results.append(tokens)
        self._latest = Inputs(spans, sampled=sampled), hidden
        return lambda: [list(tokens) for tokens in results]

    def submit_constrained(
        self, batch: Batch, constrain: Callable[[], Batch], verifies: bool
    ) -> Callable[[], list[Any]]:
        return self.verify(constrain()) if verifies else self.submit(constrain())

    def commit(self, counts: Mapping[int, int]) -> None:
        with np.errstate(all="ignore"):
            for layer in self._delta_layers:
                for slot, count in counts.items():
                    layer.commit(slot, count)

    def logprobs(self) -> Callable[[], list[Logprobs | None]]:
        return self._logprobs.copy

    def readouts(self) -> Callable[[], list[ReadoutResult]]:
        inputs, hidden = self._latest
        results = []
        for span, rows in span_rows(inputs.spans):
            if span.readout is None:
                continue
            scored, top, pooled = span.readout
            normed, following = hidden.normed[rows], [*span.tokens[1:], span.following]
            scored_rows, pooled_rows = ([index - span.start for index in each] for each in (scored, pooled))
            with np.errstate(all="ignore"):  # A NaN shows in the results.
                logits = zip(scored_rows, self._row_logits(normed[scored_rows]), strict=True)
                logprobs = [_prompt_logprobs(own, following[row], top) for row, own in logits]
                hidden_sum = normed[pooled_rows].sum(0, np.float64) if pooled else None
            results.append(ReadoutResult(logprobs, hidden_sum))
        return results.copy

    def draft(self, count: int) -> None:
        assert self._drafter is not None
        inputs, hidden = self._latest
        with np.errstate(all="ignore"):
            self._drafter.draft(inputs, hidden, count if inputs.sampled else 0)

    def skip_drafter(self, batch: Batch) -> None:
        assert self._drafter is not None
        self._drafter.skip(Inputs(batch))

    def first_drafts(self, slots: Sequence[int]) -> Callable[[], list[int]]:
        return [self.read_drafts(slot)[0] for slot in slots].copy

    def read_drafts(self, slot: int) -> list[int]:
        return list(self.samplers[slot].drafts.values())[: self._config.drafts]

    def logits(self, batch: Batch) -> Floats:
        return self._run(Inputs(batch), slice(None))[1]

    def score(self, span: Span, targets: Sequence[int], baseline: Baseline | None = None) -> Callable[[], Scores]:
        with np.errstate(all="ignore"):  # A NaN shows in the scores.
            own = self._last_logits(span, len(targets))
            theirs: Iterable[Floats | None] = [None] * len(targets)
            if baseline is not None:
                assert isinstance(baseline.backend, ReferenceBackend)
                theirs = baseline.backend._last_logits(baseline.span, len(targets))
            scores = Scores.joined([_score_row(*row) for row in zip(own, targets, theirs, strict=True)])
        return lambda: scores

    def close(self) -> None:
        self._allocate(0, 0)
        for weight in self._weights.values():
            weight.values = np.empty(0, np.float32)

    def _allocate(self, pages: int, slots: int) -> None:
        for attention in self.attention_layers:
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
        return [part for layer in self.attention_layers if layer.paged == paged for part in layer.planes]

    def _last_logits(self, span: Span, count: int) -> Iterator[Floats]:
        """Run a pass now, and yield its last rows' logits for the tokenizer's ids as they are asked for."""
        return self._row_logits(self._model.forward(Inputs([span])).normed[len(span.tokens) - count :])

    def _row_logits(self, normed: Floats) -> Iterator[Floats]:
        head, epilogue = self._model.head[0].values[: self._config.tokenizer_size], self._model.head.epilogue
        blocks = (normed[first : first + self.score_rows] for first in range(0, len(normed), self.score_rows))
        return (row for block in blocks for row in finished(epilogue, block @ head.T))

    def _run(self, inputs: Inputs, rows: list[int] | slice) -> tuple[Hidden, Floats]:
        """Return a pass's final residual stream, and the logits of some of its rows."""
        with np.errstate(all="ignore"):  # A NaN is reported where it is sampled.
            hidden: Hidden = self._model.forward(inputs)
            return hidden, self._model.head.product(hidden.normed[rows])


def _score_row(logits: Floats, target: int, baseline_logits: Floats | None) -> Scores:
    """Score one target. Both rows of logits cover the tokenizer's ids and no more."""
    log_q = _log_softmax(logits)
    if baseline_logits is None:
        return Scores(np.array([log_q[target]], np.float32))
    log_p = _log_softmax(baseline_logits)
    divergence = np.sum(np.exp(log_p) * (log_p - log_q))
    own, baseline, kl = np.array([[log_q[target]], [log_p[target]], [divergence]], np.float32)
    return Scores(own, baseline, kl, np.array([logits.argmax() == baseline_logits.argmax()]))


def _prompt_logprobs(logits: Floats, target: int, top: int) -> PromptLogprobs:
    logs = _log_softmax(logits)
    better = np.count_nonzero(logits[:target] >= logits[target]) + np.count_nonzero(logits[target:] > logits[target])
    best = best_first(logits, top).tolist() if top else []
    return PromptLogprobs(float(logs[target]), 1 + int(better), tuple((each, float(logs[each])) for each in best))


def _log_softmax(logits: Floats) -> NDArray[np.float64]:
    if not np.isfinite(logits).all():
        return np.full(len(logits), np.nan)
    shifted = logits.astype(np.float64) - logits.max()
    result: NDArray[np.float64] = shifted - np.log(np.exp(shifted).sum())
    return result


def _copy_values(sources: Sequence[Floats], targets: Sequence[Floats]) -> None:
    """Copy values in order, until either list ends."""
    values = np.concatenate([np.empty(0, np.float32), *(source.reshape(-1) for source in sources)])
    for target in targets:
        part, values = values[: target.size], values[target.size :]
        target.reshape(-1)[: part.size] = part
