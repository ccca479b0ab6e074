"""A backend without weights, for tests of everything above the kernels."""

from dataclasses import dataclass, replace

from ninfer_cli.ops.batch import LAST_SAMPLED, PAGE_TOKENS, Odds
from ninfer_cli.ops.reference import ReferenceBackend

IMAGE_PAGES = 3


@dataclass
class _Slot:
    sampling: object
    drawn: list
    draws: object = None
    last: int | None = None


class ScriptedBackend(ReferenceBackend):
    """Draws what `script(prompt_ids)` yields, and then `filler`. Set both on `runtime.backend`, or in a subclass.

    `script` is called at a sequence's first draw. If its next token is masked out, the lowest allowed id is drawn in
    its place. Pages hold token ids and a slot's state is the tokens that it has read, so a pass fails an assertion if
    the engine gives it a wrong page or state, as it does if the engine breaks another rule of `Backend`.
    It passes for a hybrid model whatever the artifact is, unless `image_pages` is 0.
    """

    filler = 0
    image_pages = IMAGE_PAGES

    def __init__(self, limits):
        super().__init__(limits)
        self.limits = limits
        self.passes = []
        """The lengths of each pass's spans."""
        self.slots, self.states, self.pages, self._scripts = {}, {}, {}, {}
        self._unread, self._odds = [], []

    def script(self, prompt_ids):
        return ()

    def choose(self, slot, tokens):
        """The token that follows `tokens`, before any mask."""
        if slot.draws is None:
            slot.draws = self._resumed_script(slot, tokens) if slot.drawn else iter(self.script(tokens))
            self._scripts[id(slot.drawn)] = slot.drawn, tokens, slot.draws
        return next(slot.draws, self.filler)

    def plan(self, model):
        plan = super().plan(model)
        return replace(plan, state=self.limits.slots * self.image_pages * plan.page)

    def start(self, pages, progress, host_pages=0):
        self.device_pages, self.all_pages = pages, pages + host_pages

    def open_slot(self, slot, sampling, drawn=()):
        assert 0 <= slot < self.limits.slots
        self.slots[slot] = _Slot(sampling, drawn)

    def submit(self, batch):
        assert 0 < sum(len(span.tokens) for span in batch) <= self.limits.pass_tokens
        assert len({span.slot for span in batch}) == len(batch)
        assert len(self._unread) < 2
        for span in batch:
            written = set(span.pages[span.start // PAGE_TOKENS :].tolist())
            assert all(written.isdisjoint(other.pages.tolist()) for other in batch if other is not span)
        self.passes.append([len(span.tokens) for span in batch])
        self._odds = []
        tokens = [token for span in batch for token in self._run_span(span)]
        self._unread.append(tokens)

        def read():
            assert self._unread.pop(0) is tokens
            return tokens

        return read

    def odds(self):
        return self._odds.copy

    def copy_pages(self, sources, targets):
        assert all(0 <= page < self.all_pages for page in (*sources, *targets))
        assert set(sources).isdisjoint(targets)
        for source, target in zip(sources, targets, strict=True):
            self.pages[target] = dict(self.pages.get(source, {}))

    def save_state(self, slot, pages):
        assert len(pages) == self.image_pages
        for part, page in enumerate(pages):
            self.pages[page] = {"part": part, "state": tuple(self.states[slot])}

    def load_state(self, slot, pages):
        assert [self.pages[page]["part"] for page in pages] == list(range(self.image_pages))
        for page in pages:
            assert self.pages[page]["state"] == self.pages[pages[0]]["state"]
            self.states[slot] = list(self.pages[page]["state"])

    def _resumed_script(self, slot, tokens):
        """A sequence that was preempted comes back with the same list of drawn tokens."""
        return self._scripts[id(slot.drawn)][2]

    def _run_span(self, span):
        slot, end, pages = self.slots[span.slot], span.start + len(span.tokens), span.pages.tolist()
        assert len(pages) == -(-end // PAGE_TOKENS)
        assert max(pages) < self.device_pages
        given = [slot.last if token == LAST_SAMPLED else token for token in span.tokens]
        for index, token in enumerate(given, span.start):
            if index % PAGE_TOKENS == 0:
                self.pages[pages[index // PAGE_TOKENS]] = {}
            self.pages[pages[index // PAGE_TOKENS]][index % PAGE_TOKENS] = token
        tokens = [token for page in pages for token in self.pages[page].values()][:end]
        if span.start and self.image_pages:
            assert self.states[span.slot] == tokens[: span.start]
        self.states[span.slot] = tokens
        if span.sample:
            token = self.choose(slot, tokens)
            mask = span.masks[0] if span.masks else None
            if mask is not None and token >= 0 and not int(mask[token // 32]) >> token % 32 & 1:
                allowed = int.from_bytes(mask.tobytes(), "little")
                token = (allowed & -allowed).bit_length() - 1
            slot.last = max(token, 0)
            count = slot.sampling.top_logprobs
            best = tuple(((token + rank) % self.limits.public_tokens, -0.5 - rank) for rank in range(count or 0))
            self._odds.append(None if count is None else Odds(-0.5, best))
            yield token
