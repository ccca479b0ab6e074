"""Decides what each pass holds. It knows tokens, and nothing of tensors."""

from dataclasses import dataclass

from ninfer_cli.engine.residents import Residents
from ninfer_cli.engine.sequence import Sequence
from ninfer_cli.ops.batch import NOT_FINITE, Odds, Span

SHARED_PASS_TOKENS = 1024
"""The most in a prefill pass while streams wait for it."""
TOKENS_PER_DECODE = 256
"""Streams get a decode pass for every so many tokens of other sequences' prompts."""
MOST_PREFILL_SPANS = 16
"""A prefill's grids are sized as if every span were the longest."""


@dataclass(frozen=True)
class Pass:
    batch: list[Span]
    sequences: list[Sequence]
    drawing: list[Sequence]
    """Those whose spans sample, in order."""
    prefill: bool


class Scheduler:
    """Prefill and decode passes take turns. They are not mixed, so that decoding keeps its graphs and kernels."""

    def __init__(self, residents: Residents, pass_tokens: int) -> None:
        self._residents = residents
        self._pass_tokens = pass_tokens
        self._owed = 0
        """Prompt tokens that streams have waited for, less those that decode passes have made up for."""

    def prefill_is_next(self) -> bool:
        running = self._residents.running
        if not any(sequence.prefilling for sequence in running):
            return False
        return self._owed < self._turn_tokens or not any(sequence.decoding for sequence in running)

    def next_pass(self, may_preempt: bool) -> Pass | None:
        """The pass to queue now, if there is work and room. Its sequences move on as if it had run."""
        if not self._residents.supply_pages(may_preempt):
            return None
        decoding = [sequence for sequence in self._residents.running if sequence.decoding]
        if self.prefill_is_next():
            following = self._prefill_pass(
                min(self._pass_tokens, SHARED_PASS_TOKENS if decoding else self._pass_tokens)
            )
            self._owed = self._owed + sum(len(span.tokens) for span in following.batch) if decoding else 0
            return following
        self._owed = max(self._owed - self._turn_tokens, 0)
        return Pass([each.next_span() for each in decoding], decoding, decoding, prefill=False) if decoding else None

    def deliver(self, finished: Pass, tokens: list[int], odds: list[Odds | None]) -> list[tuple[Sequence, int]]:
        """Record a pass's results. The tokens of sequences that were released are dropped."""
        if finished.prefill:
            for sequence, span in zip(finished.sequences, finished.batch, strict=True):
                end = min(span.start + len(span.tokens), sequence.prompt_length)
                sequence.processed = max(sequence.processed, end)
        delivered = []
        for index, (sequence, token) in enumerate(zip(finished.drawing, tokens, strict=True)):
            if sequence.remaining:
                delivered.append((sequence, token))
            if token == NOT_FINITE:
                self._residents.condemn(sequence)
            elif sequence.remaining:
                sequence.tokens.append(token)
                sequence.drawn.append(token)
                sequence.remaining -= 1
                if odds and (own := odds[index]):
                    sequence.odds.append(own)
        return delivered

    @property
    def _turn_tokens(self) -> int:
        return min(TOKENS_PER_DECODE, self._pass_tokens)

    def _prefill_pass(self, room: int) -> Pass:
        """Short prompts go first, but leave the oldest half of the pass."""
        oldest, *others = (sequence for sequence in self._residents.running if sequence.prefilling)
        kept = min(_unread(oldest), (room + 1) // 2)
        spans = {}
        for sequence in sorted([oldest, *sorted(others, key=_unread)[: MOST_PREFILL_SPANS - 1]], key=_unread):
            if sequence is oldest:
                kept = 0
            if room > kept:
                spans[sequence] = sequence.next_span(room - kept)
                room -= len(spans[sequence].tokens)
        drawing = [sequence for sequence, span in spans.items() if span.sample]
        return Pass(list(spans.values()), list(spans), drawing, prefill=True)


def _unread(sequence: Sequence) -> int:
    return sequence.given - sequence.cached
