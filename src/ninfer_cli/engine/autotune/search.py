"""A greedy search: one operation's config changes at a time, and earlier winners stay in the pass."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ninfer_cli.engine.autotune.harness import Choices, Harness
from ninfer_cli.engine.autotune.plan import TuningTarget
from ninfer_cli.engine.autotune.timing import Seconds
from ninfer_cli.engine.autotune.workloads import Workload, WorkloadSet

SCREENING_ROUNDS = 3
FINALISTS = 3
CLEAR_LOSS = 0.15
"""A candidate that is this much slower in its first round is dropped."""
NOISE = 0.01
"""A loss below this share of the operation's time counts as a tie."""
PASS_NOISE = 0.002
"""A loss below this share of the whole pass counts as a tie."""
MIN_SHARE = 0.01
"""An operation is taken to cost at least this share of a pass, so that noise is not divided by almost zero."""
UNLUCKY_ROUNDS = 0.25
"""The share of its rounds that a winner may lose."""

ABSENT, TOGETHER = "(absent)", "(together)"
"""The names of timed traces that are not candidates."""
NO_GAIN, MISMATCH, NOT_REPEATED = "no clear gain", "its output differs", "its gain did not repeat"
OUTRUN, FAILED_TOGETHER, CHOSEN = "another is faster", "no gain with the bucket's other winners", "chosen"


@dataclass(frozen=True)
class SearchRules:
    repeat: int = 11
    """The number of rounds in each A/B timing that decides something."""
    margin: float = 0.03
    """The share of the operation's own time that a winner must save."""


@dataclass
class TargetResult:
    target: TuningTarget
    chosen: str = ""
    """The winner's name, or "" for the default."""
    seconds: float = 0.0
    """The time of one call with the default config, in the first primary workload."""
    gains: dict[str, list[float]] = field(default_factory=dict)
    """For each other candidate, the share of the default's time that it last saved in each primary workload."""
    verdicts: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class BucketResult:
    """The results of the targets that share a workload set."""

    workload_set: WorkloadSet
    outcomes: Sequence[TargetResult]
    pass_gains: Sequence[float] = ()
    """The share of the whole pass that the winners save in each primary workload. Empty without winners."""


class Search:
    def __init__(self, harness: Harness, rules: SearchRules) -> None:
        self._harness = harness
        self._rules = rules
        self._choices: dict[TuningTarget, str] = {}

    def settle(self, targets: Sequence[TuningTarget], tried: Callable[[TuningTarget], None]) -> BucketResult:
        """Tune targets that share a workload set. Their winners stay only if together they beat the defaults."""
        workload_set, before = targets[0].workload_set, dict(self._choices)
        outcomes = []
        for target in targets:
            outcomes.append(self._choose(target))
            if outcomes[-1].chosen:
                self._choices[target] = outcomes[-1].chosen
            tried(target)
        if self._choices == before:
            return BucketResult(workload_set, outcomes)

        gains = [self._pass_gain(workload, before) for workload in workload_set.workloads]
        primary = gains[: len(workload_set.primary)]
        if max(primary) > 0 and min(gains) >= -PASS_NOISE:
            return BucketResult(workload_set, outcomes, primary)
        self._choices = before
        for outcome in outcomes:
            if outcome.chosen:
                outcome.verdicts[outcome.chosen], outcome.chosen = FAILED_TOGETHER, ""
        return BucketResult(workload_set, outcomes)

    def _choose(self, target: TuningTarget) -> TargetResult:
        """Screen for finalists, then choose the fastest that wins its timing, is correct, and wins a second timing."""
        owner, alternatives = (target.operation, target.bucket), list(target.candidates)[1:]
        outcome = TargetResult(target, verdicts=dict.fromkeys(alternatives, NO_GAIN))
        # A pass that is cut to a short chunk may not reach the operation's bucket.
        primary, guards = (
            [each for each in workloads if owner in dict(self._harness.trace(each, {}).steps)]
            for workloads in (target.workload_set.primary, target.workload_set.guards)
        )
        if not primary:
            return outcome
        costs = {workload: self._cost(workload, target) for workload in primary}
        calls = [call[0] for call in self._harness.trace(primary[0], {}).results].count(owner)
        outcome.seconds = costs[primary[0]] / max(calls, 1)

        def timed(
            names: Iterable[str], workloads: Sequence[Workload], screening: bool = False
        ) -> dict[str, list[Seconds]]:
            gains = self._gains(target, list(names), {workload: costs[workload] for workload in workloads}, screening)
            outcome.gains |= {name: _medians(rounds[: len(primary)]) for name, rounds in gains.items()}
            return gains

        def best_first(names: Iterable[str]) -> list[str]:
            return sorted(names, key=lambda name: -sum(outcome.gains[name]))

        timed(alternatives, primary, screening=True)
        finalists = best_first(name for name in alternatives if self._is_hopeful(outcome.gains[name]))[:FINALISTS]
        final = timed(finalists, primary) if finalists else {}
        for name in best_first(name for name in final if self._wins(final[name], len(primary))):
            if outcome.chosen:
                outcome.verdicts[name] = OUTRUN
            elif not all(self._harness.agrees(workload, target, name, self._choices) for workload in primary + guards):
                outcome.verdicts[name] = MISMATCH
            else:
                costs |= {workload: self._cost(workload, target) for workload in guards if workload not in costs}
                if self._wins(timed([name], primary + guards)[name], len(primary)):
                    outcome.chosen = name
                outcome.verdicts[name] = CHOSEN if outcome.chosen else NOT_REPEATED
        return outcome

    def _cost(self, workload: Workload, target: TuningTarget) -> float:
        """The default config's time: how much shorter the pass is without its launches."""
        trace = self._harness.trace(workload, self._choices)
        traces = {target.default: trace, ABSENT: trace.without((target.operation, target.bucket))}
        whole, saved = self._harness.timer(workload, traces).run([ABSENT], SCREENING_ROUNDS)
        return float(max(np.median(saved[ABSENT]), MIN_SHARE * np.median(whole)))

    def _gains(
        self, target: TuningTarget, names: Sequence[str], costs: Mapping[Workload, float], screening: bool
    ) -> dict[str, list[Seconds]]:
        """For each candidate and workload, the share of the default's time that it saved in each round."""
        gains: dict[str, list[Seconds]] = {name: [] for name in names}
        harness, variants = self._harness, {name: {**self._choices, target: name} for name in (target.default, *names)}
        for workload, cost in costs.items():
            timer = harness.timer(workload, {name: harness.trace(workload, each) for name, each in variants.items()})
            _, saved = timer.run(names, 1 if screening else self._rules.repeat)
            if screening and (close := [name for name in names if saved[name][0] > -CLEAR_LOSS * cost]):
                _, more = timer.run(close, SCREENING_ROUNDS - 1)
                saved |= {name: np.concatenate([saved[name], more[name]]) for name in close}
            for name in names:
                gains[name].append(saved[name] / cost)
        return gains

    def _pass_gain(self, workload: Workload, before: Choices) -> float:
        traces = {"": self._harness.trace(workload, before), TOGETHER: self._harness.trace(workload, self._choices)}
        whole, saved = self._harness.timer(workload, traces).run([TOGETHER], self._rules.repeat)
        return float(np.median(saved[TOGETHER] / whole))

    def _is_hopeful(self, gains: Sequence[float]) -> bool:
        """Screening is noisy, so it asks for less than a win."""
        return max(gains) > self._rules.margin / 2 and min(gains) > -CLEAR_LOSS / 2

    def _wins(self, gains: Sequence[Seconds], primary: int) -> bool:
        """A winner gains in one of the first `primary` workloads, and loses in no workload."""
        return min(_medians(gains)) >= -NOISE and any(
            np.median(rounds) >= self._rules.margin and np.quantile(rounds, UNLUCKY_ROUNDS) > 0
            for rounds in gains[:primary]
        )


def _medians(gains: Iterable[Seconds]) -> list[float]:
    return [float(np.median(rounds)) for rounds in gains]
