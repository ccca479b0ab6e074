"""Decides which candidate wins: one route changes at a time, and those that have won stay in the pass."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ninfer_cli.engine.autotune.harness import Lineup, Rig
from ninfer_cli.engine.autotune.plan import Target
from ninfer_cli.engine.autotune.timing import Seconds
from ninfer_cli.engine.autotune.workloads import Course, Scene

HEAT_ROUNDS = 3
FINALISTS = 3
CLEAR_LOSS = 0.15
"""A candidate that is this much slower in its first round runs no other."""
NOISE = 0.01
"""A smaller loss counts as a draw."""
PASS_NOISE = 0.002
"""Likewise, of a whole pass."""
MIN_SHARE = 0.01
"""The least part of a pass that an operation is taken to cost, lest noise be divided by nearly nothing."""
UNLUCKY_ROUNDS = 0.25
"""The share of its rounds that a winner may lose."""

ABSENT, TOGETHER = "(absent)", "(together)"
"""Entrants of a race that are not candidates."""
NO_GAIN, MISMATCH, NOT_REPEATED = "no clear gain", "its output differs", "lost the rematch"
OUTRUN, FAILED_TOGETHER, CHOSEN = "another is faster", "no gain with the band's other winners", "chosen"


@dataclass(frozen=True)
class Rules:
    repeat: int = 11
    """Rounds of each timing that decides something."""
    margin: float = 0.03
    """The part of the operation's own time that a winner must save."""


@dataclass
class Outcome:
    target: Target
    chosen: str = ""
    """Empty for the default."""
    seconds: float = 0.0
    """Of one call with the default, in the first contest."""
    gains: dict[str, list[float]] = field(default_factory=dict)
    """For each challenger, the part of that time that it saved in each contest, when last timed."""
    verdicts: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class BandResult:
    """The targets that share a course."""

    course: Course
    outcomes: Sequence[Outcome]
    pass_gains: Sequence[float] = ()
    """The part of the whole pass that the winners save in each contest. Empty if there are none."""


class Search:
    def __init__(self, rig: Rig, rules: Rules) -> None:
        self._rig = rig
        self._rules = rules
        self._lineup: dict[Target, str] = {}

    def settle(self, targets: Sequence[Target], tried: Callable[[Target], None]) -> BandResult:
        """Choose for targets that share a course. Their winners stay only if together they beat the defaults."""
        course, before = targets[0].course, dict(self._lineup)
        outcomes = []
        for target in targets:
            outcomes.append(self._choose(target))
            if outcomes[-1].chosen:
                self._lineup[target] = outcomes[-1].chosen
            tried(target)
        if self._lineup == before:
            return BandResult(course, outcomes)

        gains = [self._pass_gain(scene, before) for scene in course.scenes]
        contests = gains[: len(course.contests)]
        if max(contests) > 0 and min(gains) >= -PASS_NOISE:
            return BandResult(course, outcomes, contests)
        self._lineup = before
        for outcome in outcomes:
            if outcome.chosen:
                outcome.verdicts[outcome.chosen], outcome.chosen = FAILED_TOGETHER, ""
        return BandResult(course, outcomes)

    def _choose(self, target: Target) -> Outcome:
        """Heats find the finalists. The best of them that wins the final, is right, and wins again is chosen."""
        owner, challengers = (target.operation, target.band), list(target.candidates)[1:]
        outcome = Outcome(target, verdicts=dict.fromkeys(challengers, NO_GAIN))
        # A pass that is cut to a short chunk may not reach the operation's band.
        uses = {
            scene: [step[0] for step in self._rig.tape(scene, {}).steps].count(owner) for scene in target.course.scenes
        }
        contests = [scene for scene in target.course.contests if uses[scene]]
        guards = [scene for scene in target.course.guards if uses[scene]]
        if not contests:
            return outcome
        costs = {scene: self._cost(scene, target) for scene in contests}
        calls = [call[0] for call in self._rig.tape(contests[0], {}).results].count(owner)
        outcome.seconds = costs[contests[0]] / max(calls, 1)

        def timed(names: Iterable[str], scenes: Sequence[Scene], heats: bool = False) -> dict[str, list[Seconds]]:
            gains = self._gains(target, list(names), {scene: costs[scene] for scene in scenes}, heats)
            outcome.gains |= {name: _medians(rounds[: len(contests)]) for name, rounds in gains.items()}
            return gains

        def best_first(names: Iterable[str]) -> list[str]:
            return sorted(names, key=lambda name: -sum(outcome.gains[name]))

        timed(challengers, contests, heats=True)
        finalists = best_first(name for name in challengers if self._is_hopeful(outcome.gains[name]))[:FINALISTS]
        final = timed(finalists, contests) if finalists else {}
        for name in best_first(name for name in final if self._wins(final[name], len(contests))):
            if outcome.chosen:
                outcome.verdicts[name] = OUTRUN
            elif not all(self._rig.agrees(scene, target, name, self._lineup) for scene in contests + guards):
                outcome.verdicts[name] = MISMATCH
            else:
                costs |= {scene: self._cost(scene, target) for scene in guards if scene not in costs}
                if self._wins(timed([name], contests + guards)[name], len(contests)):
                    outcome.chosen = name
                outcome.verdicts[name] = CHOSEN if outcome.chosen else NOT_REPEATED
        return outcome

    def _cost(self, scene: Scene, target: Target) -> float:
        """The default's own time: how much shorter the pass is without its launches."""
        tape = self._rig.tape(scene, self._lineup)
        race = self._rig.race(scene, {target.default: tape, ABSENT: tape.without((target.operation, target.band))})
        whole, saved = race.run([ABSENT], HEAT_ROUNDS)
        return float(max(np.median(saved[ABSENT]), MIN_SHARE * np.median(whole)))

    def _gains(
        self, target: Target, names: Sequence[str], costs: Mapping[Scene, float], heats: bool
    ) -> dict[str, list[Seconds]]:
        """For each name and scene, the part of the default's own time that each round saved."""
        gains: dict[str, list[Seconds]] = {name: [] for name in names}
        for scene, cost in costs.items():
            tapes = {name: self._rig.tape(scene, {**self._lineup, target: name}) for name in (target.default, *names)}
            race = self._rig.race(scene, tapes)
            _, saved = race.run(names, 1 if heats else self._rules.repeat)
            if heats and (close := [name for name in names if saved[name][0] > -CLEAR_LOSS * cost]):
                _, more = race.run(close, HEAT_ROUNDS - 1)
                saved |= {name: np.concatenate([saved[name], more[name]]) for name in close}
            for name in names:
                gains[name].append(saved[name] / cost)
        return gains

    def _pass_gain(self, scene: Scene, before: Lineup) -> float:
        tapes = {"": self._rig.tape(scene, before), TOGETHER: self._rig.tape(scene, self._lineup)}
        whole, saved = self._rig.race(scene, tapes).run([TOGETHER], self._rules.repeat)
        return float(np.median(saved[TOGETHER] / whole))

    def _is_hopeful(self, gains: Sequence[float]) -> bool:
        """Heats are noisy, so they ask for less than a win."""
        return max(gains) > self._rules.margin / 2 and min(gains) > -CLEAR_LOSS / 2

    def _wins(self, gains: Sequence[Seconds], contests: int) -> bool:
        """The first `contests` scenes are those that it may win in."""
        return min(_medians(gains)) >= -NOISE and any(
            np.median(rounds) >= self._rules.margin and np.quantile(rounds, UNLUCKY_ROUNDS) > 0
            for rounds in gains[:contests]
        )


def _medians(gains: Iterable[Seconds]) -> list[float]:
    return [float(np.median(rounds)) for rounds in gains]
