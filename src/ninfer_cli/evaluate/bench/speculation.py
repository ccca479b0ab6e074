"""What a speculative round costs, and how much of it was accepted."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

from ninfer_cli.engine.runtime import Runtime
from ninfer_cli.evaluate.bench.timing import RoundsRun, time_rounds

PUBLISHED_TOKENS = {("mtp", 3): 2.75, ("dflash2", 7): 3.5}
"""Tokens a round that NInfer publishes for the real 27B, by drafter and count of drafts."""


@dataclass(frozen=True)
class ProjectedRate:
    """Not a measurement: the rate if each round, at its measured cost, gave this many tokens."""

    assumed_tokens_per_round: float
    tokens_per_second: float


@dataclass(frozen=True)
class RoundCost:
    batch: int
    depth: int
    seconds: float
    """The time of a whole round, in the median run."""
    plain_seconds: float
    """The time of a decode step with no drafter loaded."""
    plain_steps: float
    """`seconds` divided by `plain_seconds`."""
    drafted_per_round: float
    """This and `accepted_per_round` are per sequence."""
    accepted_per_round: float
    tokens_per_second: float
    """The total rate of all sequences, at the measured acceptance."""
    speedup: float
    """The rate over all runs together, so with every probe of an adaptive count, divided by that of plain steps."""
    projection: ProjectedRate | None
    runs: list[RoundsRun]


def measure_rounds(
    runtime: Runtime, batch: int, depth: int, tokens: int, repeat: int, plain_seconds: float, tick: Callable[[], None]
) -> RoundCost:
    runs = time_rounds(runtime, batch, depth, tokens, repeat, tick)
    seconds, turns = median(run.seconds / run.rounds for run in runs), batch * sum(run.rounds for run in runs)
    drafted = sum(run.drafted for run in runs) / turns
    method = runtime.spec
    # An adaptive length, a large batch or n-gram drafts may have made these rounds unlike the published ones.
    assumed = PUBLISHED_TOKENS.get((method.name or "", method.drafts)) if round(drafted) == method.drafts else None
    return RoundCost(
        batch=batch,
        depth=depth,
        seconds=seconds,
        plain_seconds=plain_seconds,
        plain_steps=seconds / plain_seconds,
        drafted_per_round=drafted,
        accepted_per_round=sum(run.accepted for run in runs) / turns,
        tokens_per_second=median(run.tokens / run.seconds for run in runs),
        speedup=sum(run.tokens for run in runs) / batch * plain_seconds / sum(run.seconds for run in runs),
        projection=ProjectedRate(assumed, batch * assumed / seconds) if assumed else None,
        runs=runs,
    )
