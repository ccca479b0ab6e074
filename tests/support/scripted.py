"""A backend without weights, for tests of everything above the kernels."""

import random
import threading
from collections import deque
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np

from ninfer_cli.ops.batch import LAST_SAMPLED, MAX_SKIPPED, PAGE_TOKENS, Logprobs, drafted
from ninfer_cli.ops.reference import ReferenceBackend

SNAPSHOT_PAGES = 3
SCRIBBLE = -9
HOST_PAGE_WORDS = 4098
"""Room for a state of 4,096 tokens."""


@dataclass
class _Slot:
    sampling: object
    sampled: list
    draws: object = None
    last: int | None = None
    following: int | None = None
    drafts: list = field(default_factory=list)
    skipped: range = range(0)
    """The positions that `skip_drafter` has covered."""
    uncommitted: bool | None = False
    """None after the same sequence has opened the slot again, which may follow a round or a preemption."""


class _Script:
    """An iterable that a drafter can look ahead in."""

    def __init__(self, tokens):
        self._tokens, self._ahead = iter(tokens), []

    def peek(self, count):
        self._ahead += islice(self._tokens, max(count - len(self._ahead), 0))
        return self._ahead[:count]

    def take(self, filler):
        return self._ahead.pop(0) if self.peek(1) else filler


class ScriptedBackend(ReferenceBackend):
    """Draws what `script(prompt_ids)` yields, and then `filler`. Set both on `runtime.backend`, or in a subclass.

    `script` is called at a sequence's first draw. If its next token is masked out, the lowest allowed id is drawn in
    its place. Pages hold token ids and a slot's state is the tokens that it has read, so a pass fails an assertion if
    the engine gives it a wrong page or state, as it does if the engine breaks another rule of `Backend`.
    It passes for a hybrid model whatever the artifact is, unless `snapshot_pages` is 0.

    With an artifact that holds a drafter, each draft is what will be drawn there with the chance `accuracy`.
    """

    filler = 0
    accuracy = 1.0
    snapshot_pages = SNAPSHOT_PAGES

    def __init__(self, limits):
        super().__init__(limits)
        self.config = limits
        self.passes = []
        """The lengths of each pass's spans."""
        self.rounds = []
        """The same, of the verifying passes alone."""
        self.proposals = []
        """The count of each `draft`."""
        self.skips = 0
        self.has_drafter = False
        self._luck = random.Random(0)
        self._latest, self._verified, self._before_draft = [], {}, False
        self.slots, self.states, self.pages, self._scripts = {}, {}, {}, {}
        self._unread, self._logprobs = [], []
        self._exposed, self._unfinished, self._finished, self._finishing = {}, deque(), 0, threading.Lock()

    def script(self, prompt_ids):
        return ()

    def choose(self, slot, tokens):
        """The token that follows `tokens`, before any mask."""
        if slot.draws is None:
            slot.draws = self._resumed_script(slot, tokens) if slot.sampled else _Script(self.script(tokens))
            self._scripts[id(slot.sampled)] = slot.sampled, tokens, slot.draws
        return slot.draws.take(self.filler)

    def foresee(self, slot, tokens, count):
        """The `count` tokens that `choose` will give after `tokens`."""
        return [*(slot.draws.peek(count) if slot.draws else ()), *[self.filler] * count][:count]

    def plan(self, model, drafter=None):
        plan = super().plan(model)
        self.has_drafter = drafter is not None
        assert self.config.pass_tokens >= max(self.config.slots, self.config.verified_tokens)
        return replace(plan, state=self.config.slots * self.snapshot_pages * plan.page)

    def start(self, pages, progress, host_pages=0):
        self.device_pages, self.all_pages = pages, pages + host_pages

    def open_slot(self, slot, sampling, sampled=(), tokens=()):
        assert 0 <= slot < self.config.slots
        known = self.slots.get(slot)
        if known and sampled and known.sampled is sampled:
            known.sampling, known.following, known.uncommitted = sampling, None, None
        else:
            self.slots[slot] = _Slot(sampling, sampled)

    def submit(self, batch):
        assert all(len(span.masks) <= span.sample and min(span.tokens) >= LAST_SAMPLED for span in batch)
        self._begin(batch)
        sampled = []
        for span in batch:
            slot, tokens = self.slots[span.slot], self._write(span)
            self.states[span.slot] = tokens
            if span.sample:
                sampled.append(self._sample(slot, tokens, span.masks[0] if span.masks else None))
                self._latest.append((span, tokens))
            else:
                slot.following = span.following
                self._latest.append((span, None))
        return self._result(sampled)

    def verify(self, batch):
        [width] = {len(span.tokens) for span in batch}
        assert 1 < width <= 1 + self.config.drafts
        assert len(batch) * width <= self.config.verified_tokens
        assert not self._unread
        self._begin(batch)
        self.rounds.append(self.passes[-1])
        self._verified = {}
        return self._result([self._verify_span(span) for span in batch])

    def commit(self, counts):
        assert counts
        assert self._drafter_is_done()
        for slot, count in counts.items():
            start, tokens = self._verified.pop(slot)
            assert self.slots[slot].uncommitted is not False
            assert 1 <= count <= len(tokens) - start
            self.states[slot], self.slots[slot].uncommitted = tokens[: start + count], False

    def logprobs(self):
        assert self._before_draft or not self.has_drafter
        return self._logprobs.copy

    def draft(self, count):
        assert self._before_draft
        assert 0 <= count <= self.config.drafts
        assert not count or len(self._latest) * (count + 1) <= self.config.verified_tokens
        self._before_draft = False
        self.proposals.append(count)
        for span, tokens in self._latest:
            slot, end, own = self.slots[span.slot], span.start + len(span.tokens), count and count + 1
            assert len(span.pages) * PAGE_TOKENS >= end + own
            self._store(span.pages, end, [SCRIBBLE] * own)
            if tokens is not None:
                slot.drafts = [
                    max(token, 0) if self._luck.random() < self.accuracy else (token + 1) % self.config.tokenizer_size
                    for token in self.foresee(slot, [*tokens, slot.last], count)
                ]

    def skip_drafter(self, batch):
        assert self._before_draft
        assert sum(len(span.tokens) for span in batch) <= self.config.pass_tokens
        for span in batch:
            end = span.start + len(span.tokens)
            assert len(span.tokens) <= MAX_SKIPPED
            assert end <= len(span.pages) * PAGE_TOKENS
            self.slots[span.slot].skipped = range(span.start, end)
        self.skips += 1

    def read_drafts(self, slot):
        assert not self._before_draft
        return [*self.slots[slot].drafts, *[SCRIBBLE] * self.config.drafts][: self.config.drafts]

    def copy_pages(self, sources, targets):
        assert all(0 <= page < self.all_pages for page in (*sources, *targets))
        assert set(sources).isdisjoint(targets)
        for source, target in zip(sources, targets, strict=True):
            page = self._upload(self._exposed[source]) if source in self._exposed else self.pages.get(source, {})
            if target in self._exposed:
                self._download(page, self._exposed[target])
            else:
                self.pages[target] = dict(page)

    def host_page(self, page):
        """Copies into it land, and those out of it are checked, only when a later mark is waited for."""
        assert self.device_pages <= page < self.all_pages
        words = self._exposed.setdefault(page, np.full(HOST_PAGE_WORDS, SCRIBBLE, np.int32))
        return np.split(words.view(np.uint8), [100])

    def clear_stale_kv(self, page, tokens):
        words = self._exposed[page]
        assert words[0] == 0
        assert words[1] >= tokens
        words[1], words[2 + tokens :] = tokens, 0

    def clear_stale_state(self, page, index, length):
        assert self._exposed[page][:2].tolist() == [index + 1, length]

    def mark(self):
        with self._finishing:
            copies = self._finished + len(self._unfinished)

        def wait():
            with self._finishing:
                while self._finished < copies:
                    self._finished += 1
                    self._unfinished.popleft()()

        return wait

    def save_state(self, slot, pages):
        assert len(pages) == self.snapshot_pages
        assert self._drafter_is_done()
        assert not self.slots[slot].uncommitted
        for part, page in enumerate(pages):
            self.pages[page] = {"part": part, "state": tuple(self.states[slot])}

    def load_state(self, slot, pages):
        assert [self.pages[page]["part"] for page in pages] == list(range(self.snapshot_pages))
        for page in pages:
            assert self.pages[page]["state"] == self.pages[pages[0]]["state"]
            self.states[slot] = list(self.pages[page]["state"])

    def _download(self, page, words):
        values = page.get("state", tuple(page.values()))
        packed = np.array([page.get("part", -1) + 1, len(values), *values], np.int32)
        words.fill(SCRIBBLE)
        self._unfinished.append(lambda: np.copyto(words[: len(packed)], packed))

    def _upload(self, words):
        def check():
            assert np.array_equal(words, sent), "a host page changed during its copy"

        sent = words.copy()
        self._unfinished.append(check)
        part, values = int(sent[0]) - 1, sent[2 : 2 + sent[1]].tolist()
        return dict(enumerate(values)) if part < 0 else {"part": part, "state": tuple(values)}

    def _resumed_script(self, slot, tokens):
        """A sequence that was preempted comes back with the same list of drawn tokens."""
        return self._scripts[id(slot.sampled)][2]

    def _drafter_is_done(self):
        """Whether the drafter has taken in the latest pass, or has zeros for its tokens."""
        return not self._before_draft or all(
            len(span.tokens) == 1 and span.start in slot.skipped for span, slot in self._begun
        )

    def _begin(self, batch):
        assert 0 < sum(len(span.tokens) for span in batch) <= self.config.pass_tokens
        assert len({span.slot for span in batch}) == len(batch)
        assert len(self._unread) < 2
        assert self._drafter_is_done()
        for span in batch:
            written = set(span.pages[span.start // PAGE_TOKENS :].tolist())
            assert all(written.isdisjoint(other.pages.tolist()) for other in batch if other is not span)
        self.passes.append([len(span.tokens) for span in batch])
        self._logprobs, self._latest, self._before_draft = [], [], self.has_drafter
        self._begun = [(span, self.slots[span.slot]) for span in batch]

    def _result(self, tokens):
        self._unread.append(tokens)

        def read():
            assert self._unread[0] is tokens
            return self._unread.pop(0)

        return read

    def _write(self, span):
        """Put a span in its pages, and return all the tokens that they then hold."""
        slot, end = self.slots[span.slot], span.start + len(span.tokens)
        pages = span.pages.tolist()[: -(-end // PAGE_TOKENS)]
        assert len(pages) * PAGE_TOKENS >= end
        assert len(pages) == len(span.pages) or self.has_drafter
        assert len(span.pages) <= self.config.span_pages
        assert max(span.pages) < self.device_pages
        assert not slot.uncommitted
        held = {LAST_SAMPLED: slot.last} | {drafted(at): token for at, token in enumerate(slot.drafts, 1)}
        given = [held[token] if token < 0 else token for token in span.tokens]
        assert slot.following in (None, given[0])
        slot.following, slot.drafts = None, []
        self._store(pages, span.start, given)
        tokens = [token for page in pages for token in self.pages[page].values()][:end]
        if span.start and self.snapshot_pages:
            assert self.states[span.slot] == tokens[: span.start]
        return tokens

    def _store(self, pages, start, tokens):
        for index, token in enumerate(tokens, start):
            if index % PAGE_TOKENS == 0:
                self.pages[int(pages[index // PAGE_TOKENS])] = {}
            self.pages[int(pages[index // PAGE_TOKENS])][index % PAGE_TOKENS] = token

    def _verify_span(self, span):
        assert span.sample
        assert 0 <= span.usable < len(span.tokens)
        assert len(span.masks) in (0, len(span.tokens))
        assert all(token >= 0 or token == drafted(at) for at, token in enumerate(span.tokens))
        slot, tokens, sampled = self.slots[span.slot], self._write(span), []
        for at in range(span.usable + 1):
            read = tokens[: span.start + at + 1]
            sampled.append(self._sample(slot, read, span.masks[at] if span.masks else None))
            if tokens[len(read) :][:1] != sampled[-1:]:
                break
        self._logprobs += [None] * (len(span.tokens) - len(sampled))
        self._verified[span.slot], slot.uncommitted = (span.start, read), True
        self._latest.append((span, read))
        return sampled

    def _sample(self, slot, tokens, mask):
        token = self.choose(slot, tokens)
        if mask is not None and token >= 0 and not int(mask[token // 32]) >> token % 32 & 1:
            allowed = int.from_bytes(mask.tobytes(), "little")
            assert allowed
            token = (allowed & -allowed).bit_length() - 1
        slot.last = max(token, 0)
        count = slot.sampling.top_logprobs
        best = tuple(((token + rank) % self.config.tokenizer_size, -0.5 - rank) for rank in range(count or 0))
        self._logprobs.append(None if count is None else Logprobs(-0.5, best))
        return token
