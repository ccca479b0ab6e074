"""Puts the results between a page's markers, and its plots beside it."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks import plots, tables
from benchmarks.agents import agents_table
from benchmarks.batch_file import batch_file_table
from benchmarks.offload_table import offload_table
from benchmarks.results import Results
from benchmarks.sampling import sampling_table
from benchmarks.start import first_start_table
from benchmarks.swap import swap_table
from benchmarks.weight_formats import weight_formats_table
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.files import replacing

TABLES: dict[str, Callable[[Results], list[str]]] = {
    "speed": tables.speed_table,
    "models": tables.models_table,
    "weight-formats": weight_formats_table,
    "kv": tables.formats_table,
    "fit": tables.fit_table,
    "offload": offload_table,
    "memory": tables.memory_table,
    "start": tables.start_table,
    "first-start": first_start_table,
    "server": tables.server_table,
    "batch-file": batch_file_table,
    "swap": swap_table,
    "agents": agents_table,
    "sampling": sampling_table,
    "speculation": tables.rounds_table,
    "copies": tables.ngram_table,
    "vision": tables.vision_table,
    "disk": tables.disk_table,
    "scoring": tables.scoring_table,
    "tiers": tables.tiers_table,
    "widths": tables.prompt_lengths_table,
    "a8": tables.a8_table,
    "profile": tables.profile_table,
    "kernels": tables.kernels_table,
    "breakdown-prefill": partial(tables.breakdown_table, name="single", index=0),
    "breakdown-decode": partial(tables.breakdown_table, name="single", index=1),
    "breakdown-long": partial(tables.breakdown_table, name="single", index=2),
    "breakdown-8": partial(tables.breakdown_table, name="batches", index=0),
    "breakdown-32": partial(tables.breakdown_table, name="batches", index=1),
}
PLOTS = {
    "speed-plot": (plots.speed_plot, "Each rate as a share of the card's limit"),
    "decode-plot": (plots.decode_plot, "The time of each kernel in a decode step"),
}
OPENING = re.compile(r"<!-- benchmarks:(\S+) -->")
BLOCK = re.compile(rf"{OPENING.pattern}(?:(?!<!-- benchmarks:).)*?<!-- /benchmarks -->", re.DOTALL)
NOT_MEASURED = "Not measured."


def render(results_path: Path, page: Path) -> None:
    results, text = Results.read(results_path), page.read_text("utf-8")
    names = OPENING.findall(text)
    if not names or names != BLOCK.findall(text):
        raise NinferError(f"{page} needs pairs of markers, as in <!-- benchmarks:speed --> <!-- /benchmarks -->")
    if unknown := [name for name in names if name not in TABLES and name not in PLOTS]:
        raise NinferError(f"{page} asks for the block {unknown[0]!r}; choose from {', '.join([*TABLES, *PLOTS])}")

    def fill(match: re.Match[str]) -> str:
        name = match[1]
        paragraphs = TABLES[name](results) if name in TABLES else _plot(name, results, page)
        return "\n\n".join([f"<!-- benchmarks:{name} -->", *(paragraphs or [NOT_MEASURED]), "<!-- /benchmarks -->"])

    _write(page, BLOCK.sub(fill, text))


def _plot(name: str, results: Results, page: Path) -> list[str]:
    draw, description = PLOTS[name]
    if (image := draw(results)) is None:
        return []
    path = page.with_name(f"{page.stem}-{name.removesuffix('-plot')}.svg")
    _write(path, image)
    return [f"![{description}]({path.name})"]


def _write(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())
