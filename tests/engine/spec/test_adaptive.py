"""Adaptive widths, on a simulated GPU with a queue and a clock."""

from collections import Counter
from contextlib import contextmanager

import pytest

from ninfer_cli.engine.spec.config import Speculation
from ninfer_cli.ops.batch import Sampling
from tests.engine.toys import Toy, toy_runtime

WIDTHS = (0, 1, 2, 3, 5, 7)


def cheap(batch, drafts):
    return 1.1 + 0.05 * drafts if drafts else 1


def crowded(batch, drafts):
    """Past eight tokens a pass costs by the token."""
    return max(batch * (1 + drafts) / 8, 1) + 0.03 * drafts


def sparse(batch, drafts):
    """Each token brings its own experts."""
    return 1.4 + 0.2 * drafts if drafts else 1


def dear(batch, drafts):
    """Among rounds the widest is the best, and any is a loss."""
    return 9 if drafts else 1


class Timed(Toy):
    """A fifth of a round's cost is its drafting. The first runs of a shape cost `first_runs` more."""

    cost, first_runs = staticmethod(cheap), 0
    rule = staticmethod(lambda tokens: len(tokens) % 100)

    def __init__(self, limits):
        super().__init__(limits)
        self.now = self._idle_at = 0.0
        self._runs = Counter()

    def draft(self, count):
        super().draft(count)
        self._idle_at += self.cost(len(self.passes[-1]), count) / 5 if count else 0

    def _result(self, tokens):
        read, shape = super()._result(tokens), (len(self.passes[-1]), self.passes[-1][0] - 1)
        self._runs[shape] += 1
        self.now += self.first_runs * (self._runs[shape] <= 3)
        done = self._idle_at = max(self._idle_at, self.now) + self.cost(*shape) * (0.8 if shape[1] else 1)

        def wait():
            self.now = max(self.now, done)
            return read()

        return wait


@contextmanager
def simulated(batch=1, **traits):
    options = {"speculation": Speculation("auto", ngram_draft_tokens=0), "slots": batch, "max_context": 4096}
    with toy_runtime(kind=Timed, clock=lambda: runtime.backend.now, **options) as runtime:
        vars(runtime.backend).update(traits)
        for _ in range(batch):
            runtime.add([5], Sampling(), 4000)
        yield runtime


def run(runtime, steps, pause=lambda step: 0):
    """How often each number of drafts was verified."""
    first = len(runtime.backend.passes)
    for step in range(steps):
        runtime.step()
        runtime.backend.now += pause(step)
    return Counter(lengths[0] - 1 for lengths in runtime.backend.passes[first:])


def share_of_the_best(widths, batch, cost, accuracy):
    tokens = {width: sum(accuracy**at for at in range(width + 1)) for width in WIDTHS}
    rate = sum(tokens[width] for width in widths.elements()) / sum(cost(batch, width) for width in widths.elements())
    return rate / max(tokens[width] / cost(batch, width) for width in WIDTHS)


@pytest.mark.parametrize(
    ("batch", "cost", "accuracy"),
    [(1, cheap, 0.9), (1, cheap, 0.5), (1, cheap, 0), (1, dear, 0.9), (2, crowded, 0.7), (8, crowded, 0.7)],
)
def test_the_width_settles_near_the_best_whatever_first_runs_cost(batch, cost, accuracy):
    with simulated(batch, cost=cost, accuracy=accuracy, first_runs=500) as runtime:
        run(runtime, 100)
        assert share_of_the_best(run(runtime, 120), batch, cost, accuracy) > 0.93


@pytest.mark.parametrize(("batch", "cost"), [(1, cheap), (1, sparse), (8, crowded), (32, crowded)])
def test_useless_drafts_cost_under_2_percent_from_the_first_token(batch, cost):
    with simulated(batch, cost=cost, accuracy=0) as runtime:
        run(runtime, 200)
        assert runtime.backend.now < 1.02 * 200 * cost(batch, 0)
        assert len(runtime.backend.proposals) < 25
        assert runtime.backend.skips < 15 or batch > 8
        assert runtime.backend.events[-6:].count("read") == 3


def test_a_resting_drafter_is_back_soon_after_its_drafts_begin_to_hit():
    with simulated(accuracy=0.9) as runtime:
        run(runtime, 40)
        runtime.backend.accuracy = 0
        run(runtime, 40)
        assert run(runtime, 400) == {0: 400}
        runtime.backend.accuracy = 0.9
        run(runtime, 80)
        assert share_of_the_best(run(runtime, 40), 1, cheap, 0.9) > 0.85


def test_a_new_request_is_probed_at_once():
    with simulated(accuracy=0) as runtime:
        run(runtime, 60)
        runtime.release(*runtime.sequences())
        runtime.backend.accuracy = 1
        sequence = runtime.add([6], Sampling(), 4000)
        run(runtime, 12)
        assert len(sequence.tokens) > 20


@pytest.mark.parametrize("pause", [lambda step: 50, lambda step: 50 * (step % 3 == 0)], ids=["always", "at times"])
@pytest.mark.parametrize("accuracy", [0, 0.9])
def test_a_slow_caller_changes_no_costs(pause, accuracy):
    with simulated(accuracy=accuracy) as runtime:
        run(runtime, 100, pause)
        assert share_of_the_best(run(runtime, 60, pause), 1, cheap, accuracy) > 0.93
