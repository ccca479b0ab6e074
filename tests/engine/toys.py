"""A runtime whose answers depend on every token and its position, and cost nothing."""

from contextlib import closing
from dataclasses import replace
from functools import cache

from ninfer_cli.engine.runtime import Runtime, RuntimeOptions
from tests.golden.models import VOCABULARY, seeded_artifact
from tests.support.scripted import SNAPSHOT_PAGES, ScriptedBackend

ARTIFACT = seeded_artifact("llama", max_position_embeddings=1 << 16)
PAGES_PER_MIB = 16


def following(tokens):
    return sum(index * token for index, token in enumerate(tokens, 1)) % (VOCABULARY - 1)


@cache
def drafting_artifact():
    return seeded_artifact("qwen35", drafters=("mtp", "dflash", "dflash2"), max_position_embeddings=1 << 16)


class Toy(ScriptedBackend):
    """`events` has each pass's lengths, and "read" when a result is waited for."""

    rule = staticmethod(following)

    def plan(self, model, drafter=None):
        self.events, page = [], 2**20 // PAGES_PER_MIB
        return replace(super().plan(model, drafter), page=page, state=self.config.slots * self.snapshot_pages * page)

    def choose(self, slot, tokens):
        return self.rule(tokens)

    def foresee(self, slot, tokens, count):
        tokens = list(tokens)
        for _ in range(count):
            tokens.append(self.rule(tokens))
        return tokens[len(tokens) - count :]

    def _result(self, tokens):
        read = super()._result(tokens)
        self.events.append(self.passes[-1])
        return lambda: self.events.append("read") or read()


def toy_runtime(snapshot_pages=SNAPSHOT_PAGES, kind=Toy, clock=float, **options):
    def make(limits):
        backend = kind(limits)
        backend.snapshot_pages = snapshot_pages
        return backend

    options = RuntimeOptions.of(**{"max_context": 256, "kv_headroom_mib": 0, **options})
    artifact = drafting_artifact() if options.speculation else ARTIFACT
    return closing(Runtime(artifact, options, VOCABULARY, make_backend=make, clock=clock))


class Oracle:
    """In place of a `NgramProposer`: drafts from `truth`, each spoiled after the next of `lengths`, and then none."""

    def __init__(self, truth, width, lengths):
        self._truth, self._width, self._lengths = truth, width, list(lengths)
        self._copies = {}

    def propose(self, tokens):
        if len(tokens) not in self._copies and self._lengths:
            right, copy = self._lengths.pop(0), (self._truth[len(tokens) :] + [1] * self._width)[: self._width]
            self._copies[len(tokens)] = [token ^ (at == right) for at, token in enumerate(copy)]
        return self._copies.get(len(tokens), [])
