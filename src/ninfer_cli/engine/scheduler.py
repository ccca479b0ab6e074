"""Decides what each pass holds. It knows tokens, pages and slots, and nothing of tensors."""

from collections import deque
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.base.errors import NinferError
from ninfer_cli.engine.pools import Pool, pages_for
from ninfer_cli.ops.batch import LAST_SAMPLED, NOT_FINITE, Sampling, Span

NO_SLOT = -1
DECODE_INPUT = (LAST_SAMPLED,)


@dataclass(eq=False)
class Sequence:
    """A prompt and what follows it. Callers read `tokens`, `limit` and `remaining`; the rest is the scheduler's."""

    tokens: list[int]
    """The prompt, then every token delivered or forced."""
    sampling: Sampling
    limit: int
    """The draws allowed by the last `add` or `extend`, cut to the context."""
    remaining: int
    """Those of them that are yet to be delivered."""
    given: int
    """The leading tokens that passes take from the host. Later ones stay on the backend, as `LAST_SAMPLED`."""
    cached: int = 0
    """Tokens in the caches once the passes queued so far have run."""
    slot: int = NO_SLOT
    pages: NDArray[np.int32] = field(default_factory=lambda: np.empty(0, np.int32))

    @property
    def final_cached(self) -> int:
        """What `cached` comes to: the last token drawn is never fed back."""
        return len(self.tokens) + self.remaining - 1

    @property
    def wants_pass(self) -> bool:
        return self.remaining > 0 and self.cached < self.final_cached

    @property
    def prefilling(self) -> bool:
        return self.cached < self.given and self.remaining > 0


@dataclass(frozen=True)
class Pass:
    batch: list[Span]
    drawing: list[Sequence]
    """Those whose spans sample, in order."""
    prefill: bool


class Scheduler:
    """First come, first served. A sequence starts once a slot and the pages for its whole limit are free.

    Prompts go before decoding, so sequences that arrive together decode together.
    """

    def __init__(self, slots: int, pages: int, pass_tokens: int, context: int) -> None:
        self.slots = Pool(slots)
        self.pages = Pool(pages)
        self._pass_tokens = pass_tokens
        self._context = context
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []

    def add(self, prompt: list[int], sampling: Sampling, limit: int) -> Sequence:
        limit = self._cut(limit, len(prompt))
        sequence = Sequence(prompt, sampling, limit, remaining=limit, given=len(prompt))
        self._waiting.append(sequence)
        return sequence

    def extend(self, sequence: Sequence, forced: list[int], limit: int) -> None:
        if sequence.remaining or (sequence not in self._running and sequence not in self._waiting):
            raise ValueError("only a sequence that has delivered its limit, and is not released, can be extended")
        length = len(sequence.tokens) + len(forced)
        limit = self._cut(limit, length)
        if limit and sequence.slot != NO_SLOT:
            missing = max(pages_for(length + limit - 1) - len(sequence.pages), 0)
            if missing > self.pages.free:
                raise NinferError("the KV cache is full; raise --kv-capacity or run fewer sequences at once")
            sequence.pages = np.concatenate([sequence.pages, np.array(self.pages.take(missing), np.int32)])
        sequence.tokens += forced
        sequence.given = length
        sequence.limit = sequence.remaining = limit

    def release(self, sequence: Sequence) -> None:
        """Passes run in order, so the slot and pages can be handed on while a queued pass still uses them."""
        sequence.remaining = 0
        if sequence in self._waiting:
            self._waiting.remove(sequence)
        elif sequence in self._running:
            self._running.remove(sequence)
            self.slots.give_back([sequence.slot])
            self.pages.give_back(sequence.pages.tolist())

    def admit(self) -> list[Sequence]:
        """Give slots and pages to waiting sequences, and return those that got them."""
        admitted = []
        while self._waiting and self.slots.free:
            sequence = self._waiting[0]
            needed = pages_for(sequence.final_cached)
            if needed > self.pages.free:
                break
            [sequence.slot] = self.slots.take(1)
            sequence.pages = np.array(self.pages.take(needed), np.int32)
            self._running.append(self._waiting.popleft())
            admitted.append(sequence)
        return admitted

    def prefill_is_next(self) -> bool:
        return any(sequence.prefilling for sequence in self._running)

    def next_pass(self) -> Pass | None:
        """The pass to queue now, if there is work. Its sequences move on as if it had run."""
        return self._prefill_pass() if self.prefill_is_next() else self._decode_pass()

    def deliver(self, finished: Pass, tokens: list[int]) -> list[tuple[Sequence, int]]:
        """Record a pass's tokens. Those of sequences that were released or have failed are dropped."""
        delivered = []
        for sequence, token in zip(finished.drawing, tokens, strict=True):
            if not sequence.remaining:
                continue
            delivered.append((sequence, token))
            if token == NOT_FINITE:
                self.release(sequence)
            else:
                sequence.tokens.append(token)
                sequence.remaining -= 1
        return delivered

    def _cut(self, limit: int, length: int) -> int:
        return max(min(limit, self._context - length), 0)

    def _prefill_pass(self) -> Pass:
        batch, drawing, room = [], [], self._pass_tokens
        for sequence in self._running:
            if room and sequence.prefilling:
                end = min(sequence.given, sequence.cached + room)
                room -= end - sequence.cached
                sample = end == sequence.given
                batch.append(_advance(sequence, sequence.tokens[sequence.cached : end], sample))
                if sample:
                    drawing.append(sequence)
        return Pass(batch, drawing, prefill=True)

    def _decode_pass(self) -> Pass | None:
        drawing = [sequence for sequence in self._running if sequence.wants_pass]
        batch = [_advance(sequence, DECODE_INPUT, sample=True) for sequence in drawing]
        return Pass(batch, drawing, prefill=False) if batch else None


def _advance(sequence: Sequence, tokens: list[int] | tuple[int, ...], sample: bool) -> Span:
    start = sequence.cached
    sequence.cached += len(tokens)
    return Span(tokens, start, sequence.slot, sequence.pages[: pages_for(sequence.cached)], sample)
