"""A runtime whose answers depend on every token and its place, and cost nothing."""

from contextlib import closing
from dataclasses import replace

from ninfer_cli.engine.runtime import Runtime, RuntimeOptions
from tests.golden.models import VOCABULARY, seeded_artifact
from tests.support.scripted import IMAGE_PAGES, ScriptedBackend

ARTIFACT = seeded_artifact("llama", max_position_embeddings=1 << 16)
PAGES_PER_MIB = 16


def following(tokens):
    return sum(index * token for index, token in enumerate(tokens, 1)) % (VOCABULARY - 1)


def toy_runtime(image_pages=IMAGE_PAGES, **options):
    class Toy(ScriptedBackend):
        """`events` has each pass's lengths, and "read" when a result is waited for."""

        def plan(self, model):
            self.events, self.image_pages = [], image_pages
            page = 2**20 // PAGES_PER_MIB
            return replace(super().plan(model), page=page, state=self.limits.slots * image_pages * page)

        def choose(self, slot, tokens):
            return following(tokens)

        def submit(self, batch):
            read = super().submit(batch)
            self.events.append(self.passes[-1])
            return lambda: self.events.append("read") or read()

    options = RuntimeOptions(**{"max_context": 256, "kv_headroom_mib": 0, **options})
    return closing(Runtime(ARTIFACT, options, VOCABULARY, make_backend=Toy))
