"""Prints what a JSON schema, and sampling without top-k, cost streams over HTTP.

Random weights are the worst case for both. Their scores are flat, and they fill every string to its `maxLength`, near
which masks are the slowest to compute.
"""

import json
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness import MODEL, MOE_MODEL, Document, Harness
from benchmarks.results import Results
from benchmarks.server import serving
from benchmarks.tables import sources, table
from ninfer_cli.base.errors import NinferError
from ninfer_cli.evaluate.serving.client import ServerClient, StreamedAnswer
from ninfer_cli.evaluate.serving.trace import joint_rate

FLAGS = (
    "--spec none --max-concurrency 8 --max-context 1024 --kv-capacity 8192 --prefill-chunk 16 --host-cache-mib 0 "
    "--device-profile off"
)
"""A small chunk and no profile leave few kernels to compile."""
WARM_UP_TOKENS, NEW_TOKENS = 48, 192
TIMEOUT_SECONDS = 600
_TEXT = {"type": "string", "maxLength": 16}
_PERSON = {
    "type": "object",
    "properties": {"name": _TEXT, "age": {"type": "integer", "minimum": 0, "maximum": 120}, "city": _TEXT},
    "required": ["name", "age", "city"],
    "additionalProperties": False,
}
_SCHEMA = {"name": "people", "schema": {"type": "array", "items": _PERSON, "minItems": 50}}
UNDER_SCHEMA = {"response_format": {"type": "json_schema", "json_schema": _SCHEMA}}


class Case(NamedTuple):
    title: str
    streams: int
    fields: dict[str, Any]
    """How its requests differ from plain ones, which have `top_k` 20, `top_p` 0.95 and no grammar."""


SCHEMA_CASE = Case("8 streams under a JSON schema", 8, UNDER_SCHEMA)
CASES = {
    MODEL: ("27B", [SCHEMA_CASE]),
    MOE_MODEL: (
        "35B-A3B",
        [
            SCHEMA_CASE,
            Case("1 stream with `top_p` 0.95 alone", 1, {"top_k": 0}),
            Case("1 stream with `min_p` 0.05 alone", 1, {"top_k": 0, "top_p": 1, "min_p": 0.05}),
        ],
    ),
}


def measure_sampling(harness: Harness) -> Document:
    rows = []
    for model, (name, cases) in CASES.items():
        with serving(harness, f"--synthetic={model}", *FLAGS.split()) as (url, _), closing(ServerClient(url)) as server:
            plain = {streams: _warm_rate(server, streams, {}) for streams in {case.streams for case in cases}}
            for title, streams, fields in cases:
                rate = _warm_rate(server, streams, fields)
                rows.append({"title": f"{name}, {title}", "tokens_per_second": rate, "plain": plain[streams]})
                print(f"{name}, {title}: {rate:,.0f} tok/s, {rate / plain[streams]:.2f} of plain", file=sys.stderr)
    return {"processor": harness.card_name(), "cases": rows}


def sampling_table(results: Results) -> list[str]:
    if not (section := results.sections.get("sampling")):
        return []
    rates = [(case["title"], case["tokens_per_second"], case["plain"]) for case in section["cases"]]
    rows = [[title, f"{rate:,.0f}", f"{plain:,.0f}", f"{rate / plain:.2f}"] for title, rate, plain in rates]
    header = ["Decode over HTTP, in all", "tok/s", "With `top_k` 20 and no schema", "Ratio"]
    return [table(header, rows), *sources(results, "sampling")]


def decode_rate(server: ServerClient, streams: int, fields: dict[str, Any], tokens: int) -> float | None:
    """Tokens a second in all, while every stream was decoding."""
    messages, fields = [{"role": "user", "content": "people"}], {"enable_thinking": False, **fields}
    answers = [StreamedAnswer(server, messages, tokens, seed, fields) for seed in range(streams)]
    return joint_rate([answer.wait() for answer in answers])


def _warm_rate(server: ServerClient, streams: int, fields: dict[str, Any]) -> float:
    decode_rate(server, streams, fields, WARM_UP_TOKENS)
    if (rate := decode_rate(server, streams, fields, NEW_TOKENS)) is None:
        raise NinferError(f"the {streams} streams never decoded together")
    return rate


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(measure_sampling(Harness(Path(folder), TIMEOUT_SECONDS))))
