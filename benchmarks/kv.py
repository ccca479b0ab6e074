"""Prints the 27B's decode rate deep in a context, for each KV format. Arguments choose among the formats."""

import json
import sys
from collections.abc import Sequence
from contextlib import closing
from statistics import median

from benchmarks.harness import MODEL, Document
from ninfer_cli.artifact.synthetic import synthetic_artifact
from ninfer_cli.engine.runtime import Runtime, RuntimeOptions
from ninfer_cli.evaluate.bench import run as bench
from ninfer_cli.evaluate.bench.roofline import count_work
from ninfer_cli.evaluate.bench.timing import decode_samples, sized_for, time_decode
from ninfer_cli.model import read_config
from ninfer_cli.ops.config import KV_DTYPES

BACKEND = "cuda"
DEPTH = 131_072
PREFILL_CHUNK = 1024
"""Two chunks are queued at a time, so a short chunk prefills little more than the copied pages need."""
TOKENS, REPEAT = 20, 3


def measure_kv(kv_dtypes: Sequence[str] = KV_DTYPES) -> Document:
    artifact, bandwidth = synthetic_artifact(MODEL), bench.card_peaks(0).read_bytes_per_second
    formats = []
    for kv_dtype in kv_dtypes:
        options = RuntimeOptions.of(backend=BACKEND, kv_dtype=kv_dtype, prefill_chunk=PREFILL_CHUNK)
        options = sized_for([(1, DEPTH + decode_samples(TOKENS, REPEAT))], options)
        with closing(Runtime(artifact, options, read_config(artifact).vocab_size)) as runtime:
            rate = TOKENS / median(time_decode(runtime, 1, DEPTH, TOKENS, REPEAT, lambda: None))
        work = count_work(artifact, kv_dtype)
        limit = bandwidth / work.step_bytes(1, DEPTH)
        formats.append({"kv_dtype": kv_dtype, "token_bytes": work.kv_bytes, "tokens_per_second": rate, "limit": limit})
        print(f"{kv_dtype}: {rate:.1f} tok/s of {limit:.1f}", file=sys.stderr)
    return {"processor": runtime.description, "depth": DEPTH, "formats": formats}


if __name__ == "__main__":
    print(json.dumps(measure_kv(sys.argv[1:] or KV_DTYPES)))
