"""Prints the time of our kernels for each operation of `layer.py`, from breakdowns of the 27B's first layers."""

import json
from collections.abc import Callable

from benchmarks.harness import MODEL, Document
from benchmarks.layer import CONTEXT, MLP_MATRICES, PROMPT_TOKENS
from ninfer_cli.artifact.families.qwen35 import FULL_ATTENTION_INTERVAL
from ninfer_cli.artifact.synthetic import synthetic_artifact
from ninfer_cli.engine.options import RuntimeOptions
from ninfer_cli.evaluate.bench.run import Cases, run_bench
from ninfer_cli.evaluate.bench.timing import last_context
from ninfer_cli.evaluate.breakdown.roofline import KernelKey
from ninfer_cli.evaluate.breakdown.run import Breakdown

LAYERS = FULL_ATTENTION_INTERVAL
"""One of these layers has attention. Having so few makes the long context quick to fill."""


def measure_our_kernels() -> Document:
    depth = CONTEXT - last_context(1, steps=1, repeat=1)
    cases = Cases((PROMPT_TOKENS,), (1,), (depth,), new_tokens=1, repeat=1, breakdown=True)
    options = RuntimeOptions.of(backend="cuda", prefill_chunk=PROMPT_TOKENS)
    report = run_bench(synthetic_artifact(MODEL, layers=LAYERS), options, cases, random_weights=True)
    chunk, step = report.breakdowns
    seconds = {"prefill delta": _cost(chunk, lambda key: key.kernel in ("delta_prepare", "delta_scan"), LAYERS - 1)}
    for kind, breakdown in (("prefill", chunk), ("decode", step)):
        seconds[f"{kind} attention"] = _cost(
            breakdown, lambda key: key.kernel in ("attention_flash", "attention_merge"), 1
        )
        for name, matrix in MLP_MATRICES.items():
            seconds[f"{kind} {name}"] = sum(row.seconds for row in breakdown.rows if row.key.matrix == matrix) / LAYERS
    return {"processor": report.processor, "seconds": seconds}


def _cost(breakdown: Breakdown, wanted: Callable[[KernelKey], bool], layers: int) -> float:
    return sum(row.seconds for row in breakdown.rows if wanted(row.key)) / layers


if __name__ == "__main__":
    print(json.dumps(measure_our_kernels()))
