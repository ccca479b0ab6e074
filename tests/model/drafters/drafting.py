"""Drives a backend with a drafter directly, and shows the logits that its drafts come from."""

from contextlib import closing, contextmanager

import numpy as np
import pytest

from ninfer_cli.base.progress import silent
from ninfer_cli.engine.cache.pools import pages_for
from ninfer_cli.model import build_model
from ninfer_cli.model.drafters import build_drafter
from ninfer_cli.ops.batch import Sampling, Span
from tests.support.backends import EMULATOR, GPU, REFERENCE, backend_config

CONTEXT = 256
DRAFTS = 15

on_every_backend = pytest.mark.parametrize(
    "backend",
    [REFERENCE, pytest.param(EMULATOR, marks=pytest.mark.slow), pytest.param(GPU, marks=pytest.mark.gpu)],
    ids=lambda kind: kind.name,
)
"""As the `backend` fixture, for tests whose kernels the emulator would compile for them alone."""


class _Watched:
    """Stands between a drafter and its backend, and notes the logits of the streams that it proposes from."""

    def __init__(self, backend):
        self._draft_ops, self._logits = backend.draft_ops, backend.ops.hidden_logits
        self.watching = False
        self.proposed, self.whole = [], None

    def __getattr__(self, name):
        return getattr(self._draft_ops, name)

    def draft_head(self, matrix, token_ids):
        self._matrix, self.token_ids = matrix, token_ids
        return self._draft_ops.draft_head(matrix, token_ids)

    def last_accepted(self, batch, hidden):
        if self.watching:
            self.whole = self._logits(hidden, self._matrix)
        return self._draft_ops.last_accepted(batch, hidden)

    def propose_best(self, batch, hidden, *arguments):
        self._note(hidden)
        self._draft_ops.propose_best(batch, hidden, *arguments)

    def propose_chain(self, batch, hidden, *arguments):
        self._note(hidden)
        self._draft_ops.propose_chain(batch, hidden, *arguments)

    def _note(self, hidden):
        if self.watching:
            self.proposed.append(self._logits(hidden, self._matrix))


class Harness:
    """Each slot's pages lie scattered over the cache, and `snapshot` is pages for one saved state."""

    def __init__(self, backend, artifact, kind, proposal_head, limits):
        self.backend, self.watched, self.tokenizer_size = backend, _Watched(backend), limits.tokenizer_size
        model = build_model(artifact, backend.ops)
        self.plan = backend.plan(model, kind and build_drafter(artifact, self.watched, model, kind, proposal_head))
        own = limits.slots * pages_for(CONTEXT)
        self.snapshot = list(range(own, own - (-self.plan.state // limits.slots // self.plan.page)))
        self.tables = np.random.default_rng(0).permutation(own).astype(np.int32).reshape(limits.slots, -1)
        backend.start(own + len(self.snapshot), silent)
        self.watched.watching = True
        for slot in range(limits.slots):
            backend.open_slot(slot, Sampling())

    def span(self, tokens, start, slot=0, **options):
        pages = self.tables[slot, : pages_for(start + len(tokens) + 1 + DRAFTS)]
        return Span([int(token) for token in tokens], start, slot, pages, **options)

    def only(self, token):
        """A mask that forces a draw."""
        mask = np.zeros(-(-self.tokenizer_size // 32), np.uint32)
        mask[token // 32] = 1 << int(token) % 32
        return mask

    def forced(self, tokens, start, end, slot=0):
        """Tokens `start` to `end` of a sequence, as a span that draws the next."""
        return self.span(tokens[start:end], start, slot, sample=True, masks=[self.only(tokens[end])])

    def take_in(self, tokens, ends, slot=0):
        """Run a sequence's first tokens, in passes that end at `ends` and draw nothing."""
        for start, end in zip([0, *ends], ends, strict=False):
            self.backend.submit([self.span(tokens[start:end], start, slot, following=int(tokens[end]))])()
            self.backend.draft(0)

    def draft(self, count):
        """The logits of each stream that the drafter proposed from."""
        self.watched.proposed = []
        self.backend.draft(count)
        return self.watched.proposed


@contextmanager
def started(backend_kind, artifact, kind, proposal_head=False, tokenizer_size=None, slots=1, **limits):
    """A `Harness`. `kind` may be None, for no drafter."""
    tokenizer_size = tokenizer_size or artifact.config()["vocab_size"]
    limits = backend_config(160, slots, tokenizer_size, span_pages=pages_for(CONTEXT), drafts=DRAFTS, **limits)
    with closing(backend_kind.make(limits)) as backend:
        for stage in getattr(backend, "stages", ()):
            stage.graphs = None  # A replayed graph would pass the drafter's code by.
        yield Harness(backend, artifact, kind, proposal_head, limits)
