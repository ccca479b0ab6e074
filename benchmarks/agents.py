"""Coding agents' turns through `ninfer serve`."""

from concurrent.futures import Future
from pathlib import Path

from benchmarks import server
from benchmarks.harness import NINFER, Document, Harness
from benchmarks.results import Results
from benchmarks.tables import sources, table

LOAD = "--agents 8 --new-tokens 0"


def measure_agents(harness: Harness, file: Future[Path]) -> Document:
    path = file.result()
    with server.serving(harness, path) as (url, _):
        report = harness.run_json([*NINFER, "bench", "--url", url, *LOAD.split(), "--json"])
    commands = [f"ninfer serve {path.name}", f"ninfer bench --url URL {LOAD}"]
    return {"commands": commands, "processor": harness.card_name(), **report["agents"]}


def agents_table(results: Results) -> list[str]:
    if not (section := results.sections.get("agents")):
        return []
    header = ["Agents", "New tokens in", "Tokens out", "Seconds", "First token", "99th-percentile gap"]
    counts = [f"{section[key]:,}" for key in ("clients", "new_tokens", "generated_tokens")]
    waits = [f"{section[key] * 1e3:,.0f} ms" for key in ("first_token_seconds", "p99_gap_seconds")]
    return [table(header, [[*counts, f"{section['seconds']:.1f}", *waits]]), *sources(results, "agents")]
