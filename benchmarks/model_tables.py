"""The Markdown for the sections of the group `models`."""

from benchmarks.baseline import MARK, OTHER_MODELS, OTHER_MODELS_NOTE
from benchmarks.harness import Document
from benchmarks.rates import case_of, rates_of, speed, title_of
from benchmarks.results import Results
from benchmarks.tables import sources, table

TITLES = {
    "mixture": "Qwen3.6-35B-A3B",
    "gguf": "27B as Q4_K and Q5_K",
    "ternary": "Ternary Bonsai 2 27B",
    "ternary-a8": "The same with 8-bit activations",
}


def models_table(results: Results) -> list[str]:
    rows = [_row(name, rate) for name in TITLES for rate in sorted(rates_of(results, name), key=case_of)]
    if not rows:
        return []
    header = ["tok/s", "ninfer", "Limit", "Of limit", "llama.cpp", "Ratio"]
    return [table(header, rows), *sources(results, *TITLES), OTHER_MODELS_NOTE]


def _row(name: str, rate: Document) -> list[str]:
    ours, peer = rate["tokens_per_second"], OTHER_MODELS.get((name, rate["kind"], rate["batch"]))
    beside = [f"{speed(peer)} {MARK}", f"{ours / peer:.2f}x"] if peer else ["-", "-"]
    title = f"{TITLES[name]}: {title_of(rate).lower()}"
    return [title, speed(ours), speed(rate["limit"]), f"{ours / rate['limit']:.0%}", *beside]
