"""Formats a server benchmark's results as text and as JSON."""

import json
from dataclasses import asdict

from ninfer_cli.base.table import format_table
from ninfer_cli.evaluate.serving.agents import Agents
from ninfer_cli.evaluate.serving.run import CachedTurns, Decode, LoadReport, LongPrompt, TurnTiming

SCHEMA_VERSION = 1
"""Raise it when a key changes its meaning or goes away."""


def as_json(report: LoadReport) -> str:
    return json.dumps({"schema_version": SCHEMA_VERSION, **asdict(report)}, indent=2)


def as_text(report: LoadReport) -> str:
    blocks = [[f"{report.model} at {report.url}, with {_count(report.slots, 'slot')}"]]
    if report.decodes:
        blocks.append(_decodes(report.decodes))
    if report.cached_turns:
        blocks.append(_turns(report.cached_turns))
    if report.long_prompt:
        blocks.append(_long_prompt(report.long_prompt))
    if report.agents:
        blocks.append(_agents(report.agents))
    return "\n\n".join(map("\n".join, blocks))


def _decodes(decodes: list[Decode]) -> list[str]:
    rows = [
        [
            f"{_count(decode.streams, 'stream')} after {decode.prompt_tokens:,} tokens",
            *map(_speed, (decode.tokens_per_second, decode.overall_tokens_per_second)),
            *map(_milliseconds, (decode.first_token_seconds, decode.largest_gap_seconds)),
        ]
        for decode in decodes
    ]
    lines = format_table([["", "decode tok/s", "with prefill", "first token", "largest gap"], *rows])
    if any(decode.tokens_per_second is None for decode in decodes):
        lines.append("-: the streams never all decoded at once; raise --new-tokens, or lower --batch")
    return lines


def _turns(case: CachedTurns) -> list[str]:
    def row(name: str, turn: TurnTiming) -> list[str]:
        return [name, f"{turn.cached_tokens:,}", f"{turn.new_tokens:,}", _milliseconds(turn.first_token_seconds)]

    rows = [row(f"turn {number}", turn) for number, turn in enumerate(case.turns, 1)]
    first = row(f"conversation of {_count(case.messages, 'message')}", case.cold)
    return format_table([["", "cached", "new", "first token"], first, *rows])


def _long_prompt(case: LongPrompt) -> list[str]:
    tokens = case.prompt.cached_tokens + case.prompt.new_tokens
    row = [
        f"{_count(case.streams, 'stream')} beside a prompt of {tokens:,} tokens",
        *map(_speed, (case.tokens_per_second_before, case.tokens_per_second_during)),
        *map(_milliseconds, (case.largest_gap_seconds, case.prompt.first_token_seconds)),
    ]
    return format_table([["", "tok/s before", "during", "largest gap", "its first token"], row])


def _agents(case: Agents) -> list[str]:
    row = [
        *(_count(case.clients, "agent"), f"{case.seconds:,.1f} s"),
        *(f"{tokens:,}" for tokens in (case.cached_tokens, case.new_tokens, case.generated_tokens)),
        *map(_milliseconds, (case.first_token_seconds, case.p99_gap_seconds)),
    ]
    return format_table([["", "all turns", "cached", "new", "generated", "first token", "p99 gap"], row])


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _speed(tokens_per_second: float | None) -> str:
    return "-" if tokens_per_second is None else f"{tokens_per_second:,.1f}"


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.0f} ms"
