"""Prints how the 27B runs when only as much of the card is free as a smaller one has. The argument is 16 or 24."""

import json
import sys
from contextlib import closing
from statistics import median
from time import perf_counter
from typing import NamedTuple

from benchmarks.harness import MODEL, Document
from ninfer_cli.artifact.synthetic import synthetic_artifact
from ninfer_cli.base.memory import GIB
from ninfer_cli.engine.runtime import Runtime, RuntimeOptions
from ninfer_cli.evaluate.bench.timing import WARM_UP_STEPS, decode_samples, time_decode
from ninfer_cli.gpu import cuda_device
from ninfer_cli.model import read_config

TOKENS, REPEAT = 18, 3
SAMPLES = decode_samples(TOKENS, REPEAT)


class Card(NamedTuple):
    free_bytes: int
    """The memory that is free once a process has its CUDA context."""
    prompt_tokens: int
    flags: str
    options: RuntimeOptions


Q4_TABLES = RuntimeOptions.of(embedding_bits=4, lm_head_bits=4)
CARDS = {
    "16": Card(int(15.4 * GIB), 4096 - SAMPLES, "--embedding-q4 --lm-head-q4", Q4_TABLES),
    "24": Card(23 * GIB, 262_144, "--kv-dtype rk4v4", RuntimeOptions.of(kv_dtype="rk4v4")),
}


def measure_fit(name: str) -> Document:
    card, artifact, ticks = CARDS[name], synthetic_artifact(MODEL), []
    options = card.options.updated(backend="cuda", max_context=card.prompt_tokens + SAMPLES)
    with closing(cuda_device.CudaDevice(0)) as ballast:
        if (spare := ballast.free_bytes() - card.free_bytes) > 0:
            ballast.allocate(spare)
        free, began = ballast.free_bytes(), perf_counter()
        with closing(Runtime(artifact, options, read_config(artifact).vocab_size)) as runtime:
            loaded = perf_counter()
            runs = time_decode(
                runtime, 1, card.prompt_tokens, TOKENS, REPEAT, lambda: ticks.append(perf_counter()), whole=True
            )
            held = free - ballast.free_bytes()
    step = median(runs) / TOKENS
    prefill = ticks[0] - loaded - WARM_UP_STEPS * step
    return {
        "processor": runtime.description,
        "flags": f"{card.flags} --max-context {options.max_context}",
        "free_bytes": free,
        "held_bytes": held,
        "load_seconds": loaded - began,
        "prompt_tokens": card.prompt_tokens,
        "prefill_chunk": runtime.prefill_chunk,
        "rates": [
            {"kind": "prefill", "tokens_per_second": card.prompt_tokens / prefill},
            {"kind": "decode", "tokens_per_second": 1 / step},
        ],
    }


if __name__ == "__main__":
    print(json.dumps(measure_fit(sys.argv[1])))
