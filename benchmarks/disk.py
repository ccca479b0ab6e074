"""Prints a long conversation's TTFT: when prefilled, and when restored from the disk tier after a restart."""

import json
import os
import tempfile
from contextlib import closing
from pathlib import Path
from time import perf_counter

import numpy as np
import psutil

from benchmarks.harness import MODEL, Document
from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.synthetic import synthetic_artifact
from ninfer_cli.base.errors import NinferError
from ninfer_cli.engine.options import DiskOptions
from ninfer_cli.engine.runtime import Runtime, RuntimeOptions
from ninfer_cli.model import read_config
from ninfer_cli.ops.batch import Sampling

BACKEND = "cuda"
TOKENS = 32_768
OPENER_TOKENS, ANSWER_TOKENS = 5, 32


def measure_disk() -> Document:
    artifact = synthetic_artifact(MODEL)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        prefill = _answer(artifact, folder, restore=False)
        stored_bytes = sum(path.stat().st_size for path in folder.glob("*/*"))
        cached = _answer(artifact, folder, restore=True)
        _drop_from_page_cache(folder)
        cold = _answer(artifact, folder, restore=True)
    runs = {"prefill": prefill, "page cache": cached}
    runs["cold disk" if cold["reused"] else "cold disk, too slow, so prefilled"] = cold
    if cached["reused"] != TOKENS - OPENER_TOKENS:
        raise NinferError(f"a restore missed; check that {folder.parent} has room, or give another --folder")
    return {
        "commands": ["python -m benchmarks measure --only disk"],
        "processor": prefill["processor"],
        "prompt_tokens": TOKENS,
        "stored_bytes": stored_bytes,
        "first_tokens": {
            title: {key: run[key] for key in ("seconds", "bytes_from_disk", "closing_seconds")}
            for title, run in runs.items()
        },
        "same_answer": prefill["answer"] == cached["answer"] == cold["answer"],
    }


def _answer(artifact: Artifact, folder: Path, restore: bool) -> Document:
    """The life of one runtime. Each run cuts the prompt before its opener, so all compute the same bits."""
    vocabulary, process = read_config(artifact).vocab_size, psutil.Process()
    prompt = np.random.default_rng(0).integers(vocabulary, size=TOKENS).tolist()
    disk = DiskOptions(folder, restore=restore)
    options = RuntimeOptions.of(backend=BACKEND, max_context=2 * TOKENS, prefix_cache=True, host_cache_mib=0, disk=disk)
    with closing(Runtime(artifact, options, vocabulary)) as runtime:
        runtime.warm_up()
        read, began = process.io_counters().read_bytes, perf_counter()
        sequence = runtime.add(prompt, Sampling(), ANSWER_TOKENS, breakpoints=[TOKENS - OPENER_TOKENS])
        while not runtime.step():
            pass
        seconds, read = perf_counter() - began, process.io_counters().read_bytes - read
        while runtime.busy:
            runtime.step()
        began = perf_counter()
    return {
        "processor": runtime.description,
        "seconds": seconds,
        "bytes_from_disk": read,
        "closing_seconds": perf_counter() - began,
        "reused": sequence.reused,
        "answer": sequence.tokens[TOKENS:],
    }


def _drop_from_page_cache(folder: Path) -> None:
    """Evict the files from the OS's page cache. That does nothing in a tmpfs, as `bytes_from_disk` then shows."""
    for path in folder.glob("*/*"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


if __name__ == "__main__":
    print(json.dumps(measure_disk()))
