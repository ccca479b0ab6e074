"""Short prompts through `ninfer batch`, beside the same requests through `ninfer serve`."""

import json
import random
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from http import HTTPStatus
from http.client import HTTPConnection
from pathlib import Path
from time import perf_counter

import httpx

from benchmarks import server
from benchmarks.harness import NINFER, Document, Harness
from benchmarks.results import Results
from benchmarks.tables import sources, table
from ninfer_cli.base.errors import NinferError

PROMPTS, NEW_TOKENS, NUMBERS = 1000, 64, 8
ROUTE = "/v1/chat/completions"
CLIENTS_PER_SLOT = 2
"""A request is always waiting, so the server's slots never idle."""


def measure_batch_file(harness: Harness, file: Future[Path]) -> Document:
    path, bodies = file.result(), _bodies()
    source, target = harness.folder / "requests.jsonl", harness.folder / "results.jsonl"
    lines = ({"custom_id": str(at), "method": "POST", "url": ROUTE, "body": body} for at, body in enumerate(bodies))
    source.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    target.unlink(missing_ok=True)
    with server.serving(harness, path) as (url, _):
        slots = server.slots_of(url)
        began = perf_counter()
        with ThreadPoolExecutor(CLIENTS_PER_SLOT * slots) as clients:
            tokens = sum(clients.map(partial(_post, httpx.URL(url), harness.timeout), bodies))
        served = {"completion_tokens": tokens, "seconds": perf_counter() - began}
    arguments = ["batch", str(path), str(source), str(target), "--backend", server.BACKEND, "--json"]
    summary = harness.run_json([*NINFER, *arguments])
    batch = {key: summary[key] for key in served}
    return {
        "commands": [f"ninfer serve {path.name}", f"ninfer batch {path.name} {source.name} {target.name}"],
        "processor": summary["processor"],
        "requests": len(bodies),
        "slots": slots,
        "server": served,
        "batch": batch,
        "share_of_server": _rate(batch) / _rate(served),
    }


def batch_file_table(results: Results) -> list[str]:
    if not (section := results.sections.get("batch-file")):
        return []
    ways = {"server": f"`ninfer serve`, {CLIENTS_PER_SLOT * section['slots']} clients", "batch": "`ninfer batch`"}
    rows = [
        [
            label,
            f"{section[way]['completion_tokens']:,}",
            f"{section[way]['seconds']:.1f}",
            f"{_rate(section[way]):,.0f}",
            f"{_rate(section[way]) / _rate(section['server']):.1%}",
        ]
        for way, label in ways.items()
    ]
    header = [f"{section['requests']:,} short prompts", "New tokens", "Seconds", "tok/s", "Of the server"]
    return [table(header, rows), *sources(results, "batch-file")]


def _bodies() -> list[Document]:
    """Each prompt is random numbers, so none finds another in the prefix cache."""
    luck = random.Random(0)
    prompts = (" ".join(str(luck.randrange(1000)) for _ in range(NUMBERS)) for _ in range(PROMPTS))
    return [
        {"messages": [{"role": "user", "content": text}], "max_tokens": NEW_TOKENS, "ignore_eos": True, "seed": seed}
        for seed, text in enumerate(prompts)
    ]


def _post(url: httpx.URL, timeout: float, body: Document) -> int:
    """The new tokens. A shared pool of httpx is slow with a hundred connections, which would flatter the batch."""
    with closing(HTTPConnection(url.host, url.port, timeout=timeout)) as connection:
        connection.request("POST", ROUTE, json.dumps(body))
        response = connection.getresponse()
        if response.status != HTTPStatus.OK:
            raise NinferError(f"the server answered {response.status}: {response.read(300)!r}")
        return int(json.load(response)["usage"]["completion_tokens"])


def _rate(run: Document) -> float:
    return float(run["completion_tokens"] / run["seconds"])
