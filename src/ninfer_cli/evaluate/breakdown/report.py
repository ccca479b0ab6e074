"""Formats a breakdown as table cells and as JSON."""

from dataclasses import asdict
from typing import Any

from ninfer_cli.evaluate.breakdown.run import Breakdown, Row
from ninfer_cli.ops.cuda.peaks import Peaks

HEADER = ("kernel", "calls", "ms", "of pass", "us a call", "MB", "GFLOP", "rate", "of limit")


def breakdown_document(breakdown: Breakdown, peaks: Peaks) -> dict[str, Any]:
    workload = breakdown.workload
    return {
        "kind": "decode" if workload.tokens == 1 else "prefill",
        "batch": workload.spans,
        "tokens": workload.tokens,
        "context": workload.context,
        "graph": breakdown.graph,
        "seconds": breakdown.seconds,
        "unexplained_seconds": breakdown.unexplained_seconds,
        "rows": [_row_document(row, peaks) for row in breakdown.rows],
    }


def breakdown_title(breakdown: Breakdown) -> str:
    workload = breakdown.workload
    what = "one decode step" if workload.tokens == 1 else f"one prefill chunk of {workload.tokens:,} tokens"
    what += f" of {workload.spans} sequences" if workload.spans > 1 else ""
    what += f" after {workload.context:,} tokens" if workload.context else ""
    return f"{what}, {'as a graph' if breakdown.graph else 'launched one by one'}"


def breakdown_cells(breakdown: Breakdown, peaks: Peaks) -> list[list[str]]:
    def times(seconds: float) -> list[str]:
        return [f"{seconds * 1e3:,.3f}", f"{seconds / breakdown.seconds:.1%}"]

    table = [list(HEADER)]
    for row in breakdown.rows:
        work = f"{row.bytes / 1e6:,.1f}" if row.bytes else "", f"{row.flops / 1e9:,.1f}" if row.flops else ""
        each = f"{row.seconds / row.calls * 1e6:,.1f}"
        table.append([str(row.key), str(row.calls), *times(row.seconds), each, *work, *_speed(row, peaks)])
    table.append(["unexplained", "", *times(breakdown.unexplained_seconds)])
    table.append(["whole pass", str(sum(row.calls for row in breakdown.rows)), *times(breakdown.seconds)])
    return table


def _speed(row: Row, peaks: Peaks) -> list[str]:
    if not row.bytes or not row.seconds:
        return []
    share = row.share_of_limit(peaks)
    work, unit = (row.bytes / 1e9, "GB/s") if row.is_bound_by_memory(peaks) else (row.flops / 1e12, "TFLOP/s")
    return [f"{work / row.seconds:,.0f} {unit}", "" if share is None else f"{share:.0%}"]


def _row_document(row: Row, peaks: Peaks) -> dict[str, Any]:
    fields = asdict(row)
    key = fields.pop("key")
    del fields["narrow"]
    return {
        "name": str(row.key),
        **key,
        **fields,
        "bound": "memory" if row.is_bound_by_memory(peaks) else "arithmetic",
        "limit_seconds": row.limit_seconds(peaks),
        "share_of_limit": row.share_of_limit(peaks),
    }
