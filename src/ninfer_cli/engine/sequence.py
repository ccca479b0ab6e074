"""A prompt and what follows it, on its way through a runtime."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.engine.pools import Page, pages_for
from ninfer_cli.engine.speculation import Acceptance
from ninfer_cli.ops.batch import LAST_SAMPLED, Mask, Odds, Sampling, Span

NO_SLOT = -1
DECODE_INPUT = (LAST_SAMPLED,)

Guide: TypeAlias = Callable[[], Mask | None]
"""Gives the ids that the next draw may take. It is asked once the caller has had every earlier token."""


@dataclass(eq=False)
class Sequence:
    """Callers read the fields up to `slot`; the rest are the scheduler's."""

    tokens: list[int]
    """The prompt, then every token delivered or forced."""
    sampling: Sampling
    limit: int
    """The draws allowed by the last `add` or `extend`, cut to the context."""
    remaining: int
    """Those of them that are yet to be delivered."""
    prompt_length: int
    started: bool = False
    """Whether it has left the queue. It may go back there, to make room for older sequences."""
    reused: int = 0
    """Tokens of the prompt that came from the cache."""
    processed: int = 0
    """Tokens of the prompt that are done, those included."""
    odds: deque[Odds] = field(default_factory=deque)
    """One for each token delivered, if the sampling asks for them."""
    acceptance: Acceptance = field(default_factory=Acceptance)
    slot: int = NO_SLOT

    guide: Guide | None = None
    reuses: bool = False
    places: frozenset[int] = frozenset()
    """Lengths at which the caller expects later prompts to branch off."""
    stops: list[int] = field(default_factory=list)
    """Lengths still ahead at which to save it, in rising order."""
    entries: list[bytes] = field(default_factory=list)
    """The keys of the entries that it resumed from and saved."""
    drawn: list[int] = field(default_factory=list)
    """The tokens that penalties count."""
    given: int = 0
    """The leading tokens that passes take from the host. Later ones stay on the backend, as `LAST_SAMPLED`."""
    cached: int = 0
    """Tokens in the caches once the passes queued so far have run."""
    pages: list[Page] = field(default_factory=list)
    table: NDArray[np.int32] = field(default_factory=lambda: np.empty(0, np.int32))
    """The numbers of `pages`."""

    @property
    def prefilling(self) -> bool:
        return self.cached < self.given and self.remaining > 0

    @property
    def decoding(self) -> bool:
        """Whether it wants a decode pass. The last token drawn is never fed back."""
        return self.remaining > 0 and self.given <= self.cached < len(self.tokens) + self.remaining - 1

    @property
    def missing_pages(self) -> int:
        """For the tokens that it has been given, or for its next decode pass."""
        return max(pages_for(self.cached + 1 if self.decoding else self.given) - len(self.pages), 0)

    def beginning(self, length: int) -> NDArray[np.int32]:
        return np.array(self.tokens[:length], np.int32)

    def add_pages(self, pages: list[Page]) -> None:
        self.pages += pages
        self.table = np.concatenate([self.table, np.array([page.number for page in pages], np.int32)])

    def next_span(self, room: int = 1) -> Span:
        """Move on by one span: up to `room` given tokens that pass no stop, or else the last token drawn."""
        start = self.cached
        tokens = self.tokens[start : min(self.given, start + room, *self.stops[:1])] if self.prefilling else None
        self.cached += len(tokens or DECODE_INPUT)
        sample = self.cached >= self.given
        masks = [self.guide()] if sample and self.guide else []
        return Span(tokens or DECODE_INPUT, start, self.slot, self.table[: pages_for(self.cached)], sample, masks=masks)
