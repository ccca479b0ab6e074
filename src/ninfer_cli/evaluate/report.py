"""A benchmark's results, for people and for programs."""

import json
from dataclasses import asdict

from ninfer_cli.engine.memory import GIB
from ninfer_cli.evaluate.bench import Memory, Rate, Report
from ninfer_cli.evaluate.breakdown_report import breakdown_cells, breakdown_document, breakdown_title

SCHEMA_VERSION = 1
"""Raised when a key changes its meaning or goes away."""


def as_json(report: Report) -> str:
    """The fields of `Report`, with each rate's median `tokens_per_second` added."""
    rates = [{**asdict(rate), "tokens_per_second": rate.tokens_per_second} for rate in report.rates]
    breakdowns = [breakdown_document(each, report.ceilings) for each in report.breakdowns] if report.ceilings else []
    document = {"schema_version": SCHEMA_VERSION, **asdict(report), "rates": rates, "breakdowns": breakdowns}
    return json.dumps(document, indent=2)


def as_text(report: Report) -> str:
    weights = " (random weights)" if report.random_weights else ""
    lines = [f"{report.model}{weights} on {report.processor}, loaded in {report.load_seconds:.1f} s"]
    header = ["", "tok/s", "slowest", "fastest"]
    if report.ceilings:
        bandwidth, flops = report.ceilings.read_bytes_per_second, report.ceilings.bf16_flops
        lines.append(f"measured on this card: reads {bandwidth / 1e9:,.0f} GB/s, bf16 {flops / 1e12:,.0f} TFLOP/s")
        header += ["limit", "of limit"]
    lines += ["", *aligned([header, *map(_row, report.rates)])]
    if report.ceilings:
        for breakdown in report.breakdowns:
            lines += ["", breakdown_title(breakdown), *aligned(breakdown_cells(breakdown, report.ceilings))]
    return "\n".join([*lines, "", _memory(report.memory)])


def _row(rate: Rate) -> list[str]:
    if rate.kind == "prefill":
        name = f"prefill of {rate.tokens:,} tokens"
    elif rate.kind == "score":
        name = f"scoring of {rate.tokens:,} input tokens"
    else:
        name = "decode" + (f" after {rate.depth:,} tokens" if rate.depth else "")
        name += f", {rate.batch} sequences in all" if rate.batch > 1 else ""
    tokens = rate.batch * rate.tokens
    speeds = rate.tokens_per_second, tokens / max(rate.seconds), tokens / min(rate.seconds)
    row = [name, *(f"{speed:,.1f}" for speed in speeds)]
    return [*row, f"{rate.limit:,.1f}", f"{rate.tokens_per_second / rate.limit:.0%}"] if rate.limit else row


def aligned(rows: list[list[str]]) -> list[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip() for name, *cells in rows]


def _memory(memory: Memory) -> str:
    parts = f"weights {memory.weights / GIB:.2f} + KV {memory.kv / GIB:.2f} + state {memory.state / GIB:.2f}"
    if memory.held is None:
        return f"memory, GiB: {parts}"
    rest = memory.held - memory.weights - memory.kv - memory.state
    return f"GPU memory held, GiB: {memory.held / GIB:.2f} = {parts} + other {rest / GIB:.2f}"
