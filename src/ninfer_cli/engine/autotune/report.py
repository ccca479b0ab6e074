"""The table that `ninfer calibrate` prints: each operation's default config against the chosen one."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from ninfer_cli.base.table import format_table
from ninfer_cli.engine.autotune.plan import TuningTarget
from ninfer_cli.engine.autotune.search import BucketResult, TargetResult
from ninfer_cli.ops.cuda.runtime.dispatch import LAST_BUCKET, bucket_start

HEADER = ("Operation", "Tokens", "Default", "Time", "Chosen", "Gain", "")


def as_report(results: Sequence[BucketResult], detail: bool) -> str:
    """With `detail`, every candidate has a row with its gain and verdict."""
    buckets = [[row for outcome in result.outcomes for row in _rows(outcome, detail)] for result in results]
    table = iter(format_table([HEADER, *chain(*buckets)], left=(0, 2, 4, 6)))
    lines = [next(table)]
    for result, rows in zip(results, buckets, strict=True):
        gain = f": {_percentages(result.pass_gains)} of the pass saved" if result.pass_gains else ""
        lines += ["", f"{' / '.join(map(str, result.workload_set.primary))}{gain}", *islice(table, len(rows))]
    outcomes = [outcome for result in results for outcome in result.outcomes]
    changed = sum(bool(outcome.chosen) for outcome in outcomes)
    return "\n".join([*lines, "", f"{changed} of {len(outcomes)} kernel configs differ from the default."])


def _rows(outcome: TargetResult, detail: bool) -> Iterator[tuple[str, ...]]:
    target, gain = outcome.target, _percentages(outcome.gains.get(outcome.chosen, ()))
    time = f"{outcome.seconds * 1e6:,.1f} us"
    yield target.key, _token_range(target), target.default, time, outcome.chosen or "the default", gain, ""
    if detail:
        for name in sorted(outcome.gains, key=lambda name: -sum(outcome.gains[name])):
            yield "", "", "", "", name, _percentages(outcome.gains[name]), outcome.verdicts[name]


def _token_range(target: TuningTarget) -> str:
    first = bucket_start(target.operation.buckets, target.bucket)
    if target.bucket == LAST_BUCKET:
        return f"{first}+"
    return str(first) if first == target.bucket else f"{first}-{target.bucket}"


def _percentages(gains: Iterable[float]) -> str:
    return " / ".join(f"{gain:.1%}" for gain in gains)
