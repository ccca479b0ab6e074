"""Prints how fast a decode step reads the 27B's first layers, with all their matrices in one format."""

import json
from contextlib import closing
from statistics import median

from benchmarks.harness import Document
from benchmarks.results import Results
from benchmarks.tables import sources, table
from ninfer_cli.artifact.convert.recipes import Recipe
from ninfer_cli.artifact.quant.formats import FORMATS, Q4, Format
from ninfer_cli.artifact.synthetic import config_27b, with_random_weights
from ninfer_cli.engine.runtime import Runtime, RuntimeOptions
from ninfer_cli.evaluate.bench.roofline import count_work
from ninfer_cli.evaluate.bench.timing import decode_samples, sized_for, time_decode

BACKEND = "cuda"
COMPARED = (Q4, *(FORMATS[f"gguf_{name}"] for name in ("q4_k", "q6_k", "iq4_xs", "iq3_s")))
CONFIG = config_27b(16) | {"vocab_size": 4096}
"""A small head leaves nearly all of a step to the layers."""
TOKENS, REPEAT = 40, 3


def measure_weight_formats() -> Document:
    rates = {}
    for format in COMPARED:
        processor, rates[format.short_name] = _bytes_per_second(format)
    return {"processor": processor, "layers": CONFIG["num_hidden_layers"], "bytes_per_second": rates}


def _bytes_per_second(format: Format) -> tuple[str, float]:
    artifact = with_random_weights("one", CONFIG, Recipe("one", format, format, format), 0, {}, 0, None, False)
    options = RuntimeOptions.of(backend=BACKEND, prefill_chunk=1, device_profile="off")
    options = sized_for([(1, 1 + decode_samples(TOKENS, REPEAT))], options)
    with closing(Runtime(artifact, options, CONFIG["vocab_size"])) as runtime:
        step = median(time_decode(runtime, 1, 0, TOKENS, REPEAT, lambda: None)) / TOKENS
    return runtime.description, count_work(artifact).step_bytes(1, 0) / step


def weight_formats_table(results: Results) -> list[str]:
    if not (section := results.sections.get("weight-formats")):
        return []
    rates = section["bytes_per_second"]
    rows = [[f"`{name}`", f"{rate / 1e9:,.0f}", f"{rate / rates[Q4.short_name]:.0%}"] for name, rate in rates.items()]
    header = [f"Decode of the 27B's first {section['layers']} layers", "Stored GB/s", f"Of `{Q4.short_name}`"]
    return [table(header, rows), *sources(results, "weight-formats")]


if __name__ == "__main__":
    print(json.dumps(measure_weight_formats()))
