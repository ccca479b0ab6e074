"""The interface between drafters and backends.

A drafter runs after every pass of the model. It takes in that pass's tokens, and then proposes drafts for each span
that sampled. They stay on the backend, where a later pass takes them as `drafted(number)`. A drafter decides only how
fast the model runs, never what it says.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.ops.batch import LAST_SAMPLED
from ninfer_cli.ops.protocol import Attention, Floats, ForwardBatch, Hidden, Layer, Matrix, Norm, Ops, Rows

SELECTOR_CANDIDATES = 16

Head: TypeAlias = Layer
Convolution: TypeAlias = Layer


@dataclass(frozen=True)
class Selector:
    """Scores a candidate c after a token p as `logit[c] + sum(predecessor[p] * (projection h) * successor[c])`."""

    projection: Matrix
    predecessor: Matrix
    successor: Matrix


class DraftOps(Protocol):
    """The operations that only drafters need. `batch` is the model's pass where a method says so."""

    @property
    def ops(self) -> Ops:
        """The ordinary operations, on the stage that has the model's head."""

    def draft_head(self, matrix: Matrix, token_ids: NDArray[np.int32] | None) -> Head:
        """Declare a head whose row r scores `token_ids[r]`, or else id r. Only the tokenizer's ids are proposed."""

    def block_attention_layer(self, attention: Attention) -> Layer:
        """Declare a DFlash layer. It rotates by each token's index, and takes neither YaRN nor the KV format."""

    def convolution(self, base: Floats, projection: Matrix, group: int) -> Convolution:
        """Declare two convolutions over a span's tokens, one for a branch's input and one for its output.

        `base` is [side, tap, width], tap 1 taking the token before. `projection` gives each token's additions to it,
        as [side, tap, width / group].
        """

    def ahead(
        self, batch: ForwardBatch, offset: int, tokens: Sequence[int], following: int = LAST_SAMPLED
    ) -> ForwardBatch:
        """Make a batch for the drafter, with a span for each span that sampled in the model's pass `batch`.

        It starts `offset` after that span's last accepted token, so 0 is where `LAST_SAMPLED` stands. The tokens after
        the first are all the same. Its first operation must be `embed` or `pair_with_next`.
        """

    def pair_with_next(
        self, batch: ForwardBatch, hidden: Hidden, table: Matrix, token_norm: Norm, hidden_norm: Norm
    ) -> tuple[Hidden, Rows]:
        """Return a zero residual stream, and each token's `[token_norm(table[next token]), hidden_norm(normed)]`.

        A span's last accepted token is followed by the sampled one, or else by `Span.following`. `hidden` is used up.
        """

    def last_accepted(self, batch: ForwardBatch, hidden: Hidden) -> Hidden:
        """Select the row of the last accepted token of each span that sampled in the model's pass `batch`."""

    def linear_features(self, batch: ForwardBatch, matrix: Matrix, norm: Norm) -> Hidden:
        """Start a residual stream as the matrix times the features that the model's pass `batch` kept."""

    def append_context(self, batch: ForwardBatch, layer: Layer, key: Rows, value: Rows) -> None:
        """Normalise, rotate and cache as `attend` does, without attending."""

    def zeros(self, width: int) -> Rows:
        """Return a row of zeros for each token of any batch, which must not be written."""

    def convolve(self, batch: ForwardBatch, hidden: Hidden, convolution: Convolution) -> Hidden:
        """Put the normalised residual stream through side 0 of the convolution. All spans have the same length."""

    def add_convolved(
        self, batch: ForwardBatch, hidden: Hidden, rows: Rows, matrix: Matrix, convolution: Convolution, norm: Norm
    ) -> Hidden:
        """Do as `add_linear`, through side 1 of the convolution that `convolve` was last given."""

    def propose_best(self, batch: ForwardBatch, hidden: Hidden, head: Head, first: int) -> None:
        """Choose each span's draft `first + i` among the `SELECTOR_CANDIDATES` best ids of its row i.

        The choice takes steps 3 to 6 of the slot's `Sampling`. So it has the noise that the model will sample that
        position with, and the two agree nearly as often as their distributions allow. Of equal scores the head's lower
        row is the better. `hidden` has equally many rows for each span that sampled in the model's pass `batch`.
        Draft 0 is skipped.
        """

    def propose_chain(self, batch: ForwardBatch, hidden: Hidden, head: Head, selector: Selector) -> None:
        """Do as `propose_best` from 0, but score each draft's candidates after the draft before."""


class Drafter(Protocol):
    def draft(self, batch: ForwardBatch, hidden: Hidden, count: int) -> None:
        """Read the model's pass and its final residual stream, and propose `count` drafts, which may be none."""

    def skip(self, batch: ForwardBatch) -> None:
        """Cache keys and values of zero for the batch's tokens."""
