"""A prompt and what follows it, on its way through a runtime."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.engine.cache.pools import Page, pages_for
from ninfer_cli.engine.cache.prefix import UNSALTED
from ninfer_cli.engine.schedule.images import PromptImages
from ninfer_cli.engine.spec.config import Acceptance
from ninfer_cli.engine.spec.ngram import NgramProposer
from ninfer_cli.ops.batch import LAST_SAMPLED, PAGE_TOKENS, Logprobs, Mask, Sampling, Span

NO_SLOT = -1
DECODE_INPUT = [LAST_SAMPLED]

GrammarMasks: TypeAlias = Callable[[list[int]], list[Mask]]
"""Gives the ids that the next draw may take, and then those after each of some drafts, as far as these are allowed.

It is asked once the caller has had every earlier token, and must not raise.
"""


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
    logprobs: deque[Logprobs] = field(default_factory=deque)
    """One for each token delivered, if the sampling asks for them."""
    acceptance: Acceptance = field(default_factory=Acceptance)
    slot: int = NO_SLOT

    grammar_masks: GrammarMasks | None = None
    images: PromptImages | None = None
    ngram: NgramProposer | None = None
    drafts: int = 0
    """What the drafter proposed after its latest draw."""
    reuses: bool = False
    salt: bytes = UNSALTED
    """The digest of its cache salt."""
    breakpoints: frozenset[int] = frozenset()
    """Lengths at which the caller expects later prompts to branch off."""
    snapshot_at: list[int] = field(default_factory=list)
    """Lengths still ahead at which to save it, in rising order."""
    entries: list[bytes] = field(default_factory=list)
    """The keys of the entries that it resumed from and saved."""
    sampled: list[int] = field(default_factory=list)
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
    def next_length(self) -> int:
        """With the tokens that it has been given, or after its next plain decode pass."""
        return self.cached + 1 if self.decoding else self.given

    @property
    def shift(self) -> int:
        """Of the positions of the tokens after its last image."""
        return self.images.shift if self.images else 0

    def cache_key(self, length: int) -> bytes:
        """The prefix cache knows the first `length` tokens by this key."""
        tokens = np.array(self.tokens[:length], np.int32)
        if self.images:
            self.images.sign(tokens)
        return self.salt + tokens.tobytes()

    def add_pages(self, pages: list[Page]) -> None:
        self.pages += pages
        self.table = np.concatenate([self.table, np.array([page.number for page in pages], np.int32)])

    def take(self, token: int, logprobs: Logprobs | None) -> None:
        self.tokens.append(token)
        self.sampled.append(token)
        self.remaining -= 1
        if logprobs:
            self.logprobs.append(logprobs)

    def advance(self, tokens: int, proposals: int) -> tuple[int, NDArray[np.int32]]:
        """Move on. Returns a span's start, and its pages with room for the drafter's `proposals`."""
        start = self.cached
        self.cached += tokens
        return start, self.table[: pages_for(self.cached + proposals + 1 if proposals else self.cached)]

    def skip_prompt(self) -> tuple[list[int], list[int]]:
        """For benchmarks: move on to the last given token. Returns whole cached pages to copy, and those to fill."""
        whole, self.cached = self.cached // PAGE_TOKENS, self.given - 1
        skipped = self.table[whole : pages_for(self.cached)]
        return np.resize(self.table[:whole], len(skipped)).tolist(), skipped.tolist()

    def prefill_tokens(self, room: int) -> list[int]:
        """Up to `room` given tokens that pass no stop."""
        return self.tokens[self.cached : min(self.given, self.cached + room, *self.snapshot_at[:1])]

    def next_span(self, tokens: list[int], proposals: int) -> Span:
        """Move on by its `prefill_tokens`, or by `DECODE_INPUT`."""
        start, pages = self.advance(len(tokens), proposals)
        if self.cached < self.given:
            span = Span(tokens, start, self.slot, pages, following=self.tokens[self.cached], shift=self.shift)
        else:
            masks = self.grammar_masks([]) if self.grammar_masks else ()
            span = Span(tokens, start, self.slot, pages, sample=True, masks=masks, shift=self.shift)
        if self.images and start < self.images.end:
            positions, embedded = (
                self.images.positions(start, self.cached),
                self.images.embedded(start, self.cached),
            )
            return replace(span, positions=positions, embedded=embedded)
        return span
