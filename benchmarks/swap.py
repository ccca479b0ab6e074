"""How long a request waits while the router swaps one model for another."""

import tempfile
from concurrent.futures import Future
from pathlib import Path
from time import perf_counter

import httpx

from benchmarks import server
from benchmarks.harness import Document, Harness
from benchmarks.results import Results
from benchmarks.tables import sources, table
from ninfer_cli.base.errors import NinferError

NAMES = ("first", "second", "first")
"""Both name one file, so each load is from the page cache."""


def measure_swap(harness: Harness, file: Future[Path]) -> Document:
    path, seconds = file.result(), []
    with tempfile.NamedTemporaryFile("w", suffix=".ini") as preset:
        print(*(f"[{name}]\nmodel = {path}" for name in set(NAMES)), sep="\n", file=preset, flush=True)
        with server.serving(harness, f"--models-preset={preset.name}") as (url, _):
            for name in NAMES:
                body, began = {"model": name, "prompt": "Hello", "max_tokens": 1}, perf_counter()
                response = httpx.post(f"{url}/v1/completions", json=body, timeout=harness.timeout, trust_env=False)
                if response.is_error:
                    raise NinferError(f"the server answered {response.status_code}: {response.text[:300]}")
                seconds.append(perf_counter() - began)
    commands = ["ninfer serve --models-preset FILE"]
    return {
        "commands": commands,
        "processor": harness.card_name(),
        "load_seconds": seconds[0],
        "swap_seconds": seconds[-1],
    }


def swap_table(results: Results) -> list[str]:
    if not (section := results.sections.get("swap")):
        return []
    rows = [["The first load", f"{section['load_seconds']:.1f}"], ["A swap back", f"{section['swap_seconds']:.1f}"]]
    return [table(["Request to first token", "Seconds"], rows), *sources(results, "swap")]
