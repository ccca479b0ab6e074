"""The table that `ninfer calibrate` prints: each operation's default config against the chosen one."""

from collections.abc import Iterable, Iterator, Sequence

from ninfer_cli.engine.autotune.plan import TuningTarget
from ninfer_cli.engine.autotune.search import BucketResult, TargetResult
from ninfer_cli.ops.cuda.runtime.dispatch import LAST_BUCKET, bucket_start

HEADER = ("Operation", "Widths", "Default", "Time", "Chosen", "Gain", "")
RIGHT_ALIGNED = ("Widths", "Time", "Gain")


def as_report(results: Sequence[BucketResult], detail: bool) -> str:
    """With `detail`, every candidate has a row with its gain and verdict."""
    buckets = [[row for outcome in result.outcomes for row in _rows(outcome, detail)] for result in results]
    widths = [max(map(len, column)) for column in zip(HEADER, *(row for rows in buckets for row in rows), strict=True)]

    def line(row: Sequence[str]) -> str:
        cells = zip(row, widths, HEADER, strict=True)
        return "  ".join(c.rjust(n) if title in RIGHT_ALIGNED else c.ljust(n) for c, n, title in cells).rstrip()

    lines = [line(HEADER)]
    for result, rows in zip(results, buckets, strict=True):
        gain = f": {_percentages(result.pass_gains)} of the pass saved" if result.pass_gains else ""
        lines += ["", f"{' / '.join(map(str, result.workload_set.primary))}{gain}", *map(line, rows)]
    outcomes = [outcome for result in results for outcome in result.outcomes]
    changed = sum(bool(outcome.chosen) for outcome in outcomes)
    return "\n".join([*lines, "", f"{changed} of {len(outcomes)} routes leave their default."])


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
