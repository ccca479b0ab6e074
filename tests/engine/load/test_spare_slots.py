"""The slots that `Engine` takes by default."""

import random

import pytest

from ninfer_cli.base.memory import MIB
from ninfer_cli.engine.load.backends import BackendFactory
from ninfer_cli.engine.load.fit import fit_model
from ninfer_cli.engine.load.memory import held_bytes
from ninfer_cli.engine.options import RuntimeOptions
from ninfer_cli.ops.backend import MemoryPlan
from ninfer_cli.ops.reference import ReferenceBackend
from tests.golden.models import VOCABULARY, seeded_artifact

ARTIFACT = seeded_artifact("llama")


def layout(free, state=10, scratch=1, **options):
    """Sizes are in MiB. The weights take 1,000, a page 1, and each slot `state` and `scratch`."""

    class Sized(ReferenceBackend):
        def plan(self, model):
            slots, tokens = self._config.slots, self._config.pass_tokens
            return MemoryPlan(1000 * MIB, slots * state * MIB, (tokens // 8 + slots * scratch) * MIB, MIB, free * MIB)

    factory = BackendFactory(Sized, 8192, "memory", max_slots=64)
    return fit_model(ARTIFACT, factory, RuntimeOptions.of(**options), 65_536, VOCABULARY)


@pytest.mark.parametrize(
    ("free", "options", "slots", "pages"),
    [
        (3000, {}, 1, 965),
        (6000, {}, 29, 1024),
        (24_000, {}, 64, 1024),
        (24_000, {"max_context": 4096}, 64, 512),
        (24_000, {"max_context": 4096, "kv_capacity": 4096}, 64, 64),
    ],
)
def test_slots_follow_the_spare_memory(free, options, slots, pages):
    chosen = layout(free, spare_slots=True, **options)
    assert (chosen.config.slots, chosen.pages) == (slots, pages)


def test_slots_cost_one_sequence_nothing_and_leave_most_of_the_spare_memory():
    luck = random.Random(0)
    for _ in range(40):
        sizes = luck.randrange(3000, 12_000), luck.choice([0, 10, 150]), luck.choice([1, 40])
        context = luck.choice([None, 1024, 16_384])
        one, many = (layout(*sizes, max_context=context, spare_slots=spare) for spare in (False, True))
        assert (many.context, many.config.pass_tokens) == (one.context, one.config.pass_tokens)
        before = held_bytes(one.plan, one.pages)
        assert 0 <= held_bytes(many.plan, many.pages) - before <= (one.plan.free - before) / 6
