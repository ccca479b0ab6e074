"""The state of one prompt and its generated tokens in a runtime."""

from collections import deque
from dataclasses import dataclass, field, replace
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.engine.cache.pools import Page, pages_for
from ninfer_cli.engine.cache.prefix import UNSALTED
from ninfer_cli.engine.schedule.images import PromptImages
from ninfer_cli.engine.spec.config import Acceptance
from ninfer_cli.engine.spec.ngram import NgramProposer
from ninfer_cli.ops.batch import LAST_SAMPLED, Logprobs, Mask, Sampling, Span
from ninfer_cli.ops.readout import Readout, ReadoutResult

NO_SLOT = -1
DECODE_INPUT = [LAST_SAMPLED]


class Matcher(Protocol):
    """A position in a grammar, which the caller moves past each token that it is given."""

    def expect(self, token_id: int) -> None:
        """Have masks start after a sampled token that the caller is about to be given. It must not raise."""

    def masks_of(self, requests: list[tuple[Self, list[int]]]) -> list[list[Mask]]:
        """For each matcher, the mask for its next token, and one after each of its drafts that its grammar allows.

        It must not raise. A sample that gets no mask is unconstrained, so the caller must end its sequence before it.
        """


@dataclass(eq=False)
class Sequence:
    """Callers read the fields up to `slot`; the rest are the scheduler's."""

    tokens: list[int]
    """The prompt, then every token delivered or forced."""
    sampling: Sampling
    limit: int
    """How many tokens the last `add` or `extend` allowed, cut to the context."""
    remaining: int
    """How many tokens of `limit` are yet to be delivered."""
    prompt_length: int
    started: bool = False
    """Whether the sequence has ever been admitted. It may have been preempted since."""
    reused: int = 0
    """Tokens of the prompt that came from the cache."""
    processed: int = 0
    """Tokens of the prompt that are prefilled or reused."""
    logprobs: deque[Logprobs] = field(default_factory=deque)
    """One item for each token delivered, if the sampling asks for logprobs."""
    acceptance: Acceptance = field(default_factory=Acceptance)
    readout_result: ReadoutResult = field(default_factory=ReadoutResult)
    """It is complete when the first token is delivered."""
    pause_after: frozenset[int] = frozenset()
    """Nothing is sampled after one of these ids until the caller has had it. The caller may empty the set."""
    repeatable: bool = False
    """Whether its tokens must be those of plain decoding, among other sequences too. The caller may set it."""
    slot: int = NO_SLOT

    matcher: Matcher | None = None
    images: PromptImages | None = None
    ngram: NgramProposer | None = None
    readout: Readout | None = None
    """What is still to be read from the prompt. A sequence that is recomputed does not read a token twice."""
    drafts: int = 0
    """How many drafts the drafter proposed after the latest sampled token."""
    reuses: bool = False
    salt: bytes = UNSALTED
    """The digest of the cache salt."""
    breakpoints: frozenset[int] = frozenset()
    """Lengths at which the caller expects later prompts to branch off."""
    snapshot_at: list[int] = field(default_factory=list)
    """The lengths still ahead at which to take a snapshot, in rising order."""
    entries: list[bytes] = field(default_factory=list)
    """The keys of the cache entries that the sequence resumed from or saved."""
    sampled: list[int] = field(default_factory=list)
    """The sampled tokens, which penalties count."""
    given: int = 0
    """The number of leading tokens that the host supplies. Later ones stay on the backend, as `LAST_SAMPLED`."""
    cached: int = 0
    """Tokens in the caches once the passes queued so far have run."""
    pages: list[Page] = field(default_factory=list)
    table: NDArray[np.int32] = field(default_factory=lambda: np.empty(0, np.int32))
    """The page table: the numbers of `pages`."""

    @property
    def prefilling(self) -> bool:
        return self.cached < self.given and self.remaining > 0

    @property
    def decoding(self) -> bool:
        """Whether the sequence needs a decode pass. Its last sampled token is never fed back."""
        return self.remaining > 0 and self.given <= self.cached < len(self.tokens) + self.remaining - 1

    @property
    def paused(self) -> bool:
        """Whether nothing has been sampled past `tokens`: at the limit, or after an id of `pause_after`."""
        return not self.remaining or (self.tokens[-1] in self.pause_after and self.cached < len(self.tokens))

    @property
    def next_length(self) -> int:
        """The sequence's length once it is prefilled, or after its next plain decode pass."""
        return self.cached + 1 if self.decoding else self.given

    @property
    def shift(self) -> int:
        """The position minus the index, for tokens after the last image."""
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
        """Advance `cached`. Returns the span's start, and its page table with room for `proposals` drafts."""
        start = self.cached
        self.cached += tokens
        return start, self.table[: pages_for(self.cached + proposals + 1 if proposals else self.cached)]

    def prefill_tokens(self, budget: int) -> list[int]:
        """The next prefill chunk: at most `budget` tokens, up to the next snapshot position."""
        return self.tokens[self.cached : min(self.given, self.cached + budget, *self.snapshot_at[:1])]

    def next_span(self, tokens: list[int], proposals: int) -> Span:
        """Advance by `tokens`, which are a prefill chunk or `DECODE_INPUT`, and return their span."""
        start, pages = self.advance(len(tokens), proposals)
        if self.cached < self.given:
            span = Span(tokens, start, self.slot, pages, following=self.tokens[self.cached], shift=self.shift)
        else:
            span = Span(tokens, start, self.slot, pages, sample=True, shift=self.shift)
        if self.readout:
            span = replace(span, readout=self.readout.within(start, self.cached))
            self.readout = self.readout.within(self.cached, self.prompt_length)
        if self.images and start < self.images.end:
            positions, embedded = self.images.positions(start, self.cached), self.images.embedded(start, self.cached)
            return replace(span, positions=positions, embedded=embedded)
        return span
