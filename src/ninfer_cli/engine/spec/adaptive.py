"""Adaptive draft length: chooses how many drafts to verify, from the acceptance rate and the cost of passes."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from statistics import median_low
from typing import NamedTuple, TypeAlias

from ninfer_cli.engine.spec.backoff import Backoff

Clock: TypeAlias = Callable[[], float]

DRAFT_LENGTHS = (0, 1, 2, 3, 5, 7, 11)
"""The draft lengths to choose from, besides the maximum. Each costs a CUDA graph per batch size."""
REVIEW_PASSES = 8
"""The draft length is reviewed after this many passes."""
MIN_SWITCH_GAIN = 1.05
PROBE_SHARE = 0.004
"""The share of throughput that may be spent on probing each alternative: no drafts, or a neighbouring length."""
MIN_PROBE_LOSS = 0.1
FIRST_PROBE_PASSES = 64
"""A length that has never run is probed after this many passes, as its cost is only a guess."""

FIRST_RUNS = 3
"""A shape's first runs are not timed: they run eagerly and capture its graph."""
TIMINGS = 7
MIN_TIMINGS = 3
CALLER_SHARE = 0.3
"""A pass is not timed if more of its time than this went by outside `step`."""

BACKOFF_ACCEPTANCE, RESUME_ACCEPTANCE = 0.2, 0.3
"""A `Backoff` begins when fewer first drafts than the one are accepted, and ends when a probe reaches the other."""
PRIOR_MISSES = 0.5
DECAY = 15 / 16
"""The factor by which acceptance counts decay at each round."""


class StepShape(NamedTuple):
    """A decode pass's batch size, and the drafts per sequence that it verifies and proposes."""

    batch: int
    verified: int
    proposed: int


class AcceptanceRates:
    """The acceptance rate of each draft position, given that the earlier drafts were accepted.

    A position that has not been seen lately is assumed to be like the one before.
    """

    def __init__(self, most: int) -> None:
        self._tried = [0.0] * most
        self._passed = [0.0] * most

    def record(self, outcomes: Iterable[tuple[int, int]]) -> None:
        """Record one round: the numbers of drafts offered and accepted for each sequence."""
        self._tried = [DECAY * weight for weight in self._tried]
        self._passed = [DECAY * weight for weight in self._passed]
        for offered, accepted in outcomes:
            for position in range(min(accepted + 1, offered)):
                self._tried[position] += 1
                self._passed[position] += position < accepted

    @property
    def first(self) -> float:
        return self._passed[0] / (self._tried[0] + PRIOR_MISSES)

    def tokens(self) -> list[float]:
        """The tokens that a sequence can expect from a pass with 0, 1, 2... drafts."""
        expected, survival, rate = [1.0], 1.0, self.first
        for tried, passed in zip(self._tried, self._passed, strict=True):
            rate = (passed + rate) / (tried + 1)
            survival *= rate
            expected.append(expected[-1] + survival)
        return expected


@dataclass
class _Table:
    """The timings and the choice for one batch size. The mappings are keyed by draft length."""

    chosen: int | None = None
    in_use: int = 0
    """The current draft length, which differs from `chosen` during a probe."""
    passes: int = 0
    next_review: int = 0
    last_used: Counter[int] = field(default_factory=Counter)
    runs: Counter[int] = field(default_factory=Counter)
    seconds: defaultdict[int, deque[float]] = field(default_factory=lambda: defaultdict(partial(deque, maxlen=TIMINGS)))


class AdaptiveDraftLength:
    """A pass's cost is the time between the previous result and its own, as host and GPU work overlap."""

    def __init__(self, most: int, clock: Clock) -> None:
        self._most = most
        self._acceptance = AcceptanceRates(most)
        self._backoff: Backoff | None = Backoff()
        self._clock = clock
        self._tables: defaultdict[int, _Table] = defaultdict(_Table)
        self._previous: StepShape | None = None
        self._began = self._ended = 0.0

    @property
    def backs_off(self) -> bool:
        return self._backoff is not None

    def count(self, batch: int, most: int) -> int:
        """The draft length for a batch size. A batch size must always come with the same `most`."""
        if self._backoff:
            return 0
        table = self._tables[batch]
        if table.passes >= table.next_review:
            table.next_review = table.passes + REVIEW_PASSES
            table.in_use = self._review(table, batch, most)
            table.last_used[table.in_use] = table.next_review
        return table.in_use

    def proposals(self, batch: int, most: int) -> int:
        """How many drafts to ask for, which during a backoff is mostly none."""
        return int(self._backoff.probe_is_due) if self._backoff else self.count(batch, most)

    def rests(self, may_probe: bool, proposed: int) -> bool:
        """Count a plain step that was just queued, and say whether the drafter skips it."""
        return self._backoff is not None and self._backoff.rests(may_probe, bool(proposed))

    def begin_reply(self) -> None:
        if self._backoff:
            self._backoff.begin_reply()

    def forget_acceptance(self) -> None:
        self._acceptance, self._backoff = AcceptanceRates(self._most), Backoff()

    def begin_step(self) -> None:
        self._began = self._clock()

    def end_step(self, shape: StepShape | None, outcomes: list[tuple[int, int]]) -> None:
        """`shape` is None for a prefill or an n-gram round. `outcomes` go to `record`."""
        now = self._clock()
        seconds, outside = now - self._ended, self._began - self._ended
        steady = shape == self._previous
        self._previous, self._ended = shape, now
        if outcomes:
            self.record(outcomes)
        if shape is None:
            return
        table = self._tables[shape.batch]
        table.passes += 1
        if shape.verified == shape.proposed:
            table.runs[shape.verified] += 1
            if steady and table.runs[shape.verified] > FIRST_RUNS and outside < CALLER_SHARE * seconds:
                table.seconds[shape.verified].append(seconds)

    def record(self, outcomes: list[tuple[int, int]]) -> None:
        """Learn from a round or a probe, as `AcceptanceRates.record` does, and begin or end a backoff."""
        if self._backoff:
            self._acceptance = AcceptanceRates(self._most)
        self._acceptance.record(outcomes)
        if not self._backoff and self._acceptance.first < BACKOFF_ACCEPTANCE:
            self._backoff = Backoff()
        elif self._backoff and self._acceptance.first >= RESUME_ACCEPTANCE:
            self._backoff = None
            for each in self._tables.values():
                each.chosen, each.next_review = None, 0

    def _review(self, table: _Table, batch: int, most: int) -> int:
        measured = {count: median_low(times) for count, times in table.seconds.items() if len(times) >= MIN_TIMINGS}
        tokens, counts = self._acceptance.tokens(), [*(count for count in DRAFT_LENGTHS if count < most), most]
        rates = {count: tokens[count] / _cost(measured, batch, count) for count in counts}
        best = max(rates, key=rates.__getitem__)
        if table.chosen is None or rates[best] > MIN_SWITCH_GAIN * rates[table.chosen]:
            table.chosen = best
        if table.in_use != table.chosen:
            return table.chosen
        at = counts.index(table.chosen)
        for count in (0, *counts[max(at - 1, 0) : at + 2]):
            loss = max(1 - rates[count] / rates[table.chosen], MIN_PROBE_LOSS)
            has_run = table.runs[count] >= REVIEW_PASSES - 1
            wait = REVIEW_PASSES * loss / PROBE_SHARE if has_run else FIRST_PROBE_PASSES
            if table.passes - table.last_used[count] >= wait:
                return count
        return table.chosen


def _cost(measured: dict[int, float], batch: int, count: int) -> float:
    """Estimate a pass's cost from the nearest draft length that has been timed."""
    if not measured:
        return _usual_cost(batch, count)
    nearest = min(measured, key=lambda other: abs(other - count))
    return measured[nearest] * _usual_cost(batch, count) / _usual_cost(batch, nearest)


def _usual_cost(batch: int, count: int) -> float:
    """A first guess at a pass's cost, in plain decode steps."""
    return 1.1 + count * (0.04 + 0.01 * batch) if count else 1.0
