"""Decides what a pass verifies, and how much the drafter proposes after it."""

from dataclasses import dataclass
from itertools import chain

from ninfer_cli.engine.schedule.admission import SequenceManager
from ninfer_cli.engine.schedule.sequence import Sequence
from ninfer_cli.engine.spec.adaptive import AdaptiveDraftLength
from ninfer_cli.engine.spec.config import SpecConfig
from ninfer_cli.ops.batch import LAST_SAMPLED, MAX_DRAFTS, Span, drafted

NGRAM_LENGTHS = (3, 7, MAX_DRAFTS)
"""The draft lengths of n-gram rounds. They are few, as each costs a CUDA graph per batch size."""
NGRAM_FILL = 4
"""A round is lengthened for n-gram drafts only if they fill at least one in this many of the added positions."""
PADDING = 0

_DRAFTED = [drafted(number) for number in range(1, MAX_DRAFTS + 1)]


@dataclass(frozen=True)
class Drafts:
    tokens: list[int]
    from_ngram: bool


@dataclass(frozen=True)
class Round:
    length: int
    """The drafts in each span, padding included."""
    proposed: list[Drafts]
    """The drafts of each sequence."""


@dataclass(frozen=True)
class VerifyPlanner:
    spec: SpecConfig
    verified_tokens: int
    manager: SequenceManager
    adaptive: AdaptiveDraftLength | None

    def plan(self, decoding: list[Sequence]) -> Round | None:
        """Plan a round, or None if a plain pass is better. It advances nothing, so a pass may still be unread."""
        batch = len(decoding)
        if self._max_length(batch) < 1 or self._withholds:
            return None
        left = self.manager.context - max(sequence.cached for sequence in decoding) - 1
        count = self._count(batch)
        count *= count <= left
        found = (sequence.ngram.propose(sequence.tokens) if sequence.ngram else [] for sequence in decoding)
        ngrams = [ngram if len(ngram) > count else [] for ngram in found]
        if not any(ngrams) and not any(sequence.drafts for sequence in decoding):
            return None
        length = self._ngram_length(ngrams, count, left) if any(ngrams) else count
        if not length:
            return None
        proposed = []
        for sequence, ngram in zip(decoding, ngrams, strict=True):
            from_ngram = length > count and bool(ngram)
            tokens = ngram[:length] if from_ngram else _DRAFTED[: min(sequence.drafts, count)]
            proposed.append(Drafts(tokens[: sequence.remaining - 1], from_ngram))
        return Round(length, proposed) if any(drafts.tokens for drafts in proposed) else None

    def proposals(self, batch: int, end: int) -> int:
        """How many drafts to ask for after a pass of `batch` sequences that reaches `end` tokens."""
        count = 0 if self._withholds else self._most(batch)
        if self.adaptive and count:
            count = self.adaptive.proposals(batch, count)
        return count if end + count < self.manager.context else 0

    def rests(self, batch: int, proposals: int) -> bool:
        """Count a plain step that was just queued, and say whether the drafter skips it."""
        if self._withholds:
            return True
        return self.adaptive is not None and self.adaptive.rests(self._most(batch) > 0, proposals)

    def span(self, sequence: Sequence, drafts: Drafts, length: int, proposals: int) -> Span:
        """Advance the sequence as if every draft were accepted. A draft that its grammar forbids is rejected later."""
        usable = len(drafts.tokens)
        tokens = [LAST_SAMPLED, *drafts.tokens, *[PADDING] * (length - len(drafts.tokens))]
        start, pages = sequence.advance(len(tokens), proposals)
        return Span(tokens, start, sequence.slot, pages, sample=True, usable=usable, shift=sequence.shift)

    @property
    def _withholds(self) -> bool:
        """Whether to make no drafts, for a sequence that must repeat. In a batch, drafts would change the rounding."""
        running, waiting = self.manager.running, self.manager.waiting
        if not self.spec.automatic or len(running) + len(waiting) < 2:
            return False
        return any(sequence.repeatable for sequence in chain(running, waiting))

    def _max_length(self, batch: int) -> int:
        return self.verified_tokens // batch - 1

    def _most(self, batch: int) -> int:
        return max(min(self.spec.drafts, self._max_length(batch)), 0)

    def _count(self, batch: int) -> int:
        most = self._most(batch)
        return self.adaptive.count(batch, most) if self.adaptive and most else most

    def _ngram_length(self, ngrams: list[list[int]], count: int, left: int) -> int:
        """The round's draft length with these n-gram drafts, or `count` if they are too few to pay for more."""
        most, longest = min(self.spec.ngram_drafts, self._max_length(len(ngrams))), max(map(len, ngrams))
        chosen = count
        for length in (min(length, most) for length in NGRAM_LENGTHS):
            gained = sum(min(len(ngram), length) - count for ngram in ngrams if ngram)
            if count < length <= left and NGRAM_FILL * gained >= len(ngrams) * (length - count):
                chosen = length
            if length >= longest:
                break
        return chosen
