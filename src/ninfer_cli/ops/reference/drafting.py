"""The `DraftOps` protocol in fp32."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.base.errors import NinferError
from ninfer_cli.ops.batch import LAST_SAMPLED, Span, drafted
from ninfer_cli.ops.config import BackendConfig
from ninfer_cli.ops.drafting import SELECTOR_CANDIDATES, Selector
from ninfer_cli.ops.protocol import Attention, Floats
from ninfer_cli.ops.reference.attention import AttentionLayer
from ninfer_cli.ops.reference.functions import span_rows
from ninfer_cli.ops.reference.ops import Hidden, Inputs, Matrix, Norm, ReferenceOps, SampledSpan
from ninfer_cli.ops.reference.sampling import best_first, choose


@dataclass(frozen=True)
class Head:
    matrix: Matrix
    rows: NDArray[np.intp]
    """The matrix's rows that score ids of the tokenizer."""
    ids: NDArray[np.int32]
    """The id that each of `rows` scores."""


@dataclass
class Convolution:
    base: Floats
    projection: Matrix
    group: int
    kernels: Floats = field(init=False)
    """[tokens, side, tap, width]: the taps for the residual stream that `convolve` was last given."""

    def apply(self, batch: Inputs, side: int, rows: Floats) -> Floats:
        before = np.zeros_like(rows)
        for _, at in span_rows(batch.spans):
            before[at][1:] = rows[at][:-1]
        return self.kernels[:, side, 0] * rows + self.kernels[:, side, 1] * before


class BlockAttentionLayer(AttentionLayer):
    """An attention layer that rotates by each token's index, whatever positions images give it."""

    def _prepare(self, span: Span, rows: Floats, norm: Floats | None) -> Floats:
        return super()._prepare(replace(span, positions=None, shift=0), rows, norm)


class ReferenceDraftOps:
    def __init__(self, ops: ReferenceOps, config: BackendConfig) -> None:
        self.ops, self._config = ops, config

    def draft_head(self, matrix: Matrix, token_ids: NDArray[np.int32] | None) -> Head:
        ids = np.arange(matrix[0].parameter.shape[0], dtype=np.int32) if token_ids is None else token_ids
        rows = np.flatnonzero(ids < self._config.tokenizer_size)
        if not len(rows):
            raise NinferError("the proposal head scores none of the tokenizer's ids; use --full-draft-head")
        return Head(matrix, rows, ids[rows])

    def block_attention_layer(self, attention: Attention) -> AttentionLayer:
        self.ops.attention_layers.append(BlockAttentionLayer(attention))
        return self.ops.attention_layers[-1]

    def convolution(self, base: Floats, projection: Matrix, group: int) -> Convolution:
        return Convolution(base, projection, group)

    def ahead(self, batch: Inputs, offset: int, tokens: Sequence[int], following: int = LAST_SAMPLED) -> Inputs:
        spans = [
            Span(tokens, position + offset, span.slot, span.pages, following=following, shift=span.shift)
            for span, position, _ in batch.sampled
        ]
        return Inputs(spans)

    def pair_with_next(
        self, batch: Inputs, hidden: Hidden, table: Matrix, token_norm: Norm, hidden_norm: Norm
    ) -> tuple[Hidden, Floats]:
        ids = [id for span in batch.spans for id in self.ops.token_ids(span.slot, [*span.tokens[1:], span.following])]
        zeros = np.zeros_like(hidden.residual)
        return Hidden(zeros, zeros), np.hstack([token_norm(table[0].values[ids]), hidden_norm(hidden.normed)])

    def last_accepted(self, batch: Inputs, hidden: Hidden) -> Hidden:
        rows = [sampled.row for sampled in batch.sampled]
        return Hidden(hidden.residual[rows], hidden.normed[rows])

    def linear_features(self, batch: Inputs, matrix: Matrix, norm: Norm) -> Hidden:
        features = np.hstack([self.ops.features[index] for index in sorted(self.ops.features)])
        return Hidden.of(features @ matrix[0].values.T, norm)

    def append_context(self, batch: Inputs, layer: AttentionLayer, key: Floats, value: Floats) -> None:
        for span, at in span_rows(batch.spans):
            layer.append(span, key[at], value[at])

    def zeros(self, width: int) -> Floats:
        return np.broadcast_to(np.float32(0), (self._config.pass_tokens, width))

    def convolve(self, batch: Inputs, hidden: Hidden, convolution: Convolution) -> Hidden:
        (additions,) = self.ops.linear(hidden, convolution.projection)
        additions = additions.reshape(len(additions), *convolution.base.shape[:2], -1)
        convolution.kernels = convolution.base + np.repeat(additions, convolution.group, axis=-1)
        return replace(hidden, normed=convolution.apply(batch, 0, hidden.normed))

    def add_convolved(
        self, batch: Inputs, hidden: Hidden, rows: Floats, matrix: Matrix, convolution: Convolution, norm: Norm
    ) -> Hidden:
        return Hidden.of(hidden.residual + convolution.apply(batch, 1, rows @ matrix[0].values.T), norm)

    def propose_best(self, batch: Inputs, hidden: Hidden, head: Head, first: int) -> None:
        logits = self._head_logits(hidden, head)
        for sampled, number, row in self._proposed_rows(batch, hidden, first):
            sampler, best = self.ops.samplers[sampled.span.slot], best_first(logits[row], SELECTOR_CANDIDATES)
            draft = choose(head.ids[best], logits[row, best], sampler.sampling, sampled.position + number)
            sampler.drafts[drafted(number)] = draft

    def propose_chain(self, batch: Inputs, hidden: Hidden, head: Head, selector: Selector) -> None:
        logits, (gates,) = self._head_logits(hidden, head), self.ops.linear(hidden, selector.projection)
        predecessors, successors = selector.predecessor[0].values, selector.successor[0].values
        for sampled, number, row in self._proposed_rows(batch, hidden, 0):
            sampler, best = self.ops.samplers[sampled.span.slot], best_first(logits[row], SELECTOR_CANDIDATES)
            ids, previous = head.ids[best], sampler.held(drafted(number - 1))
            scores = np.nan_to_num(logits[row, best] + successors[ids] @ (predecessors[previous] * gates[row]))
            sampler.drafts[drafted(number)] = choose(ids, scores, sampler.sampling, sampled.position + number)

    def _head_logits(self, hidden: Hidden, head: Head) -> Floats:
        """NaNs and infinities become finite, as a drafter that has them only drafts badly."""
        return np.nan_to_num(self.ops.hidden_logits(hidden, head.matrix)[:, head.rows])

    def _proposed_rows(self, batch: Inputs, hidden: Hidden, first: int) -> Iterator[tuple[SampledSpan, int, int]]:
        """Yield (span, draft number, row of `hidden`), with each span's drafts in order."""
        each = len(hidden.normed) // len(batch.sampled)
        for index, sampled in enumerate(batch.sampled):
            for number in range(max(first, 1), first + each):
                yield sampled, number, index * each + number - first
