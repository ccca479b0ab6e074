"""Formats a benchmark's results as text and as JSON."""

import json
from dataclasses import asdict
from typing import Any

from ninfer_cli.base.memory import GIB
from ninfer_cli.base.table import format_table
from ninfer_cli.evaluate.bench.run import Memory, Rate, Report, SpecReport
from ninfer_cli.evaluate.bench.speculation import RoundCost
from ninfer_cli.evaluate.breakdown.report import breakdown_cells, breakdown_document, breakdown_title

SCHEMA_VERSION = 1
"""Raise it when a key changes its meaning or goes away."""


def as_json(report: Report) -> str:
    """The fields of `Report`, with each rate's median `tokens_per_second` added."""
    document: dict[str, Any] = {"schema_version": SCHEMA_VERSION, **asdict(report), "rates": _documents(report.rates)}
    peaks = report.ceilings
    document["breakdowns"] = [breakdown_document(each, peaks) for each in report.breakdowns] if peaks else []
    if report.speculation:
        document["speculation"]["prefills"] = _documents(report.speculation.prefills)
        method = document["speculation"]["method"]
        method["copies"] = method.pop("ngram_drafts")
    return json.dumps(document, indent=2)


def _documents(rates: list[Rate]) -> list[dict[str, Any]]:
    return [{**asdict(rate), "tokens_per_second": rate.tokens_per_second} for rate in rates]


def as_text(report: Report) -> str:
    weights = " (random weights)" if report.random_weights else ""
    lines = [f"{report.model}{weights} on {report.processor}, loaded in {report.load_seconds:.1f} s"]
    header = ["", "tok/s", "slowest", "fastest"]
    if report.ceilings:
        bandwidth, flops = report.ceilings.read_bytes_per_second, report.ceilings.bf16_flops
        lines.append(f"measured on this card: reads {bandwidth / 1e9:,.0f} GB/s, bf16 {flops / 1e12:,.0f} TFLOP/s")
        header += ["limit", "of limit"]
    lines += ["", *format_table([header, *map(_row, report.rates)])]
    if report.ceilings:
        for breakdown in report.breakdowns:
            lines += ["", breakdown_title(breakdown), *format_table(breakdown_cells(breakdown, report.ceilings))]
    lines += ["", _memory(report.memory)]
    return "\n".join(lines + (_speculation(report.speculation, header) if report.speculation else []))


def _speculation(speculating: SpecReport, header: list[str]) -> list[str]:
    method, rounds = speculating.method, speculating.rounds
    parts = {
        f"{method.drafts} drafts": method.drafter,
        "the proposal head": method.proposal_head,
        f"n-gram drafts of up to {method.ngram_drafts} tokens": method.ngram_drafts,
        "adaptive": method.adaptive,
    }
    lines = [
        "",
        f"with {method.name}: {', '.join(filter(parts.get, parts))}" if method.name else "with no room for drafts",
    ]
    if speculating.prefills:
        lines += ["", *format_table([header, *map(_row, speculating.prefills)])]
    if rounds:
        columns = ["a whole round", "ms", "plain step, ms", "plain steps", "drafted", "accepted", "tok/s", "of plain"]
        lines += ["", *format_table([columns, *map(_round_row, rounds)])]
    projections = [
        f"projection, not measured: {_decode_name(cost.batch, cost.depth)}: {ahead.tokens_per_second:,.1f} tok/s "
        f"if a round gave NInfer's published {ahead.assumed_tokens_per_round:g} tokens"
        for cost in rounds
        if (ahead := cost.projection)
    ]
    return [*lines, *[""] * bool(projections), *projections, "", _memory(speculating.memory)]


def _round_row(cost: RoundCost) -> list[str]:
    figures = cost.seconds * 1e3, cost.plain_seconds * 1e3, cost.plain_steps
    cells = [f"{figure:,.2f}" for figure in (*figures, cost.drafted_per_round, cost.accepted_per_round)]
    return [_decode_name(cost.batch, cost.depth), *cells, f"{cost.tokens_per_second:,.1f}", f"{cost.speedup:.1%}"]


def _decode_name(batch: int, depth: int) -> str:
    name = "decode" + (f" after {depth:,} tokens" if depth else "")
    return name + (f", {batch} sequences in all" if batch > 1 else "")


def _row(rate: Rate) -> list[str]:
    if rate.kind == "prefill":
        name = f"prefill of {rate.tokens:,} tokens"
    elif rate.kind == "score":
        name = f"scoring of {rate.tokens:,} input tokens"
    else:
        name = _decode_name(rate.batch, rate.depth)
    tokens = rate.batch * rate.tokens
    speeds = rate.tokens_per_second, tokens / max(rate.seconds), tokens / min(rate.seconds)
    row = [name, *(f"{speed:,.1f}" for speed in speeds)]
    return [*row, f"{rate.limit:,.1f}", f"{rate.tokens_per_second / rate.limit:.0%}"] if rate.limit else row


def _memory(memory: Memory) -> str:
    parts = f"weights {memory.weights / GIB:.2f} + KV {memory.kv / GIB:.2f} + state {memory.state / GIB:.2f}"
    if memory.held is None:
        return f"memory, GiB: {parts}"
    rest = memory.held - memory.weights - memory.kv - memory.state
    return f"GPU memory held, GiB: {memory.held / GIB:.2f} = {parts} + other {rest / GIB:.2f}"
