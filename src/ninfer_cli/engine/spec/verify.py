"""Decides what a pass verifies, and how much the drafter proposes after it.

No choice here may depend on the values of the drafter's drafts: that would bias rejection sampling.
"""

from dataclasses import dataclass

from ninfer_cli.engine.schedule.sequence import Sequence
from ninfer_cli.engine.spec.adaptive import AdaptiveDraftLength
from ninfer_cli.engine.spec.config import SpecConfig
from ninfer_cli.ops.backend import Backend
from ninfer_cli.ops.batch import LAST_SAMPLED, MAX_DRAFTS, Mask, Span, drafted

COPY_WIDTHS = (3, 7, MAX_DRAFTS)
"""The draft lengths of n-gram rounds. They are few, as each costs a CUDA graph per batch size."""
COPIES_SHARE = 4
"""A round is lengthened for n-gram drafts only if they fill at least one in this many of the added positions."""
PADDING = 0

_DRAFTED = [drafted(number) for number in range(1, MAX_DRAFTS + 1)]


@dataclass(frozen=True)
class Drafts:
    """One sequence's drafts."""

    tokens: list[int]
    copied: bool


@dataclass(frozen=True)
class Round:
    width: int
    """The drafts in each span, padding included."""
    proposed: list[Drafts]


class VerifyPlanner:
    def __init__(
        self,
        spec: SpecConfig,
        verified_tokens: int,
        context: int,
        backend: Backend,
        adaptive: AdaptiveDraftLength | None,
    ) -> None:
        self._adaptive = adaptive
        self._spec = spec
        self._verified_tokens = verified_tokens
        self._context = context
        self._backend = backend

    def plan(self, decoding: list[Sequence]) -> Round | None:
        """Plan a round, or None if a plain pass is better. It advances nothing, so a pass may still be unread."""
        batch = len(decoding)
        if self._room(batch) < 1:
            return None
        left = self._context - max(sequence.cached for sequence in decoding) - 1
        count = self._count(batch)
        count *= count <= left
        copies = [copy if len(copy := _copy(sequence)) > count else [] for sequence in decoding]
        width = self._copy_width(copies, count, left) if any(copies) else count
        if not width:
            return None
        proposed = []
        for sequence, copy in zip(decoding, copies, strict=True):
            copied = width > count and bool(copy)
            tokens = copy[:width] if copied else _DRAFTED[: min(sequence.drafts, count)]
            proposed.append(Drafts(tokens[: sequence.remaining - 1], copied))
        return Round(width, proposed) if any(offer.tokens for offer in proposed) else None

    def proposals(self, batch: int, end: int) -> int:
        """How many drafts to ask for after a pass of `batch` sequences that reaches `end` tokens."""
        count = self._count(batch)
        return count if end + count < self._context else 0

    def span(self, sequence: Sequence, offer: Drafts, width: int, proposals: int) -> Span:
        """Advance the sequence as if every draft were accepted. A draft that its grammar forbids is rejected later."""
        usable = len(offer.tokens)
        masks: list[Mask | None] = []
        if sequence.grammar_masks:
            values = self._backend.read_drafts(sequence.slot)[:usable] if usable and not offer.copied else offer.tokens
            masks += sequence.grammar_masks(values)
            usable = len(masks) - 1
            masks += [None] * (width - usable)
        tokens = [LAST_SAMPLED, *offer.tokens, *[PADDING] * (width - len(offer.tokens))]
        start, pages = sequence.advance(len(tokens), proposals)
        return Span(tokens, start, sequence.slot, pages, sample=True, masks=masks, usable=usable, shift=sequence.shift)

    def _room(self, batch: int) -> int:
        return self._verified_tokens // batch - 1

    def _count(self, batch: int) -> int:
        most = max(min(self._spec.drafts, self._room(batch)), 0)
        return self._adaptive.count(batch, most) if self._adaptive and most else most

    def _copy_width(self, copies: list[list[int]], count: int, left: int) -> int:
        """The round's draft length with these n-gram drafts, or `count` if they are too few to pay for more."""
        most, longest = min(self._spec.ngram_drafts, self._room(len(copies))), max(map(len, copies))
        chosen = count
        for width in (min(width, most) for width in COPY_WIDTHS):
            gained = sum(min(len(copy), width) - count for copy in copies if copy)
            if count < width <= left and COPIES_SHARE * gained >= len(copies) * (width - count):
                chosen = width
            if width >= longest:
                break
        return chosen


def _copy(sequence: Sequence) -> list[int]:
    return sequence.ngram.propose(sequence.tokens) if sequence.ngram else []
