"""Prints how a model runs, with no flags, on a card that is too small for it. The argument is a name in `CASES`."""

import json
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from functools import partial
from itertools import count
from statistics import median
from time import perf_counter
from typing import NamedTuple

import numpy as np

from benchmarks.harness import MODEL, MOE_MODEL, Document
from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.parameter import Store
from ninfer_cli.artifact.summary import tensor_ids
from ninfer_cli.artifact.synthetic import synthetic_artifact
from ninfer_cli.base.memory import GIB, MIB
from ninfer_cli.base.progress import silent
from ninfer_cli.engine.runtime import Runtime, RuntimeOptions
from ninfer_cli.evaluate.bench.timing import time_decode, time_prefill
from ninfer_cli.gpu import cuda_device
from ninfer_cli.gpu.device import host_bytes
from ninfer_cli.model import read_config
from ninfer_cli.ops.cuda.offload.lookahead import time_copy
from ninfer_cli.ops.cuda.runtime.workspace import BF16_BYTES

DEPTH, PROMPT_TOKENS, REPEAT = 512, 8192, 3
LINK_BYTES = 512 * MIB


class Case(NamedTuple):
    model: str
    free_gib: float
    """The memory that is free once a process has its CUDA context."""
    steps: int = 32
    """The decode steps of one run."""
    prefill: bool = True
    favoured: int | None = None
    """How many of each layer's experts its router chooses from, if not all. The resident model is then timed too."""


CASES = {
    "7": Case(MOE_MODEL, 7.2),
    "11": Case(MOE_MODEL, 11.2),
    "15": Case(MOE_MODEL, 15.2),
    "skewed": Case(MOE_MODEL, 11.2, steps=100, prefill=False, favoured=132),
    "dense": Case(MODEL, 11.2, steps=2, prefill=False),
}


class SkewedStore(Store):
    """A store in which the routers' rows of all but the first experts are zeros, which almost never score highest."""

    def __init__(self, artifact: Artifact, favoured: int) -> None:
        bindings, config = artifact.directory.bindings, artifact.config()
        self._store = artifact.store
        self._routers = {id for name in bindings if name.endswith("moe/router") for id in tensor_ids(bindings[name])}
        self._zeros = [rows * config["hidden_size"] * BF16_BYTES for rows in (favoured, config["num_experts"])]

    def read_into(self, id: str, offset: int, out: memoryview) -> None:
        self._store.read_into(id, offset, out)
        if id in self._routers:
            first, end = (max(position - offset, 0) for position in self._zeros)
            np.frombuffer(out, np.uint8)[first:end] = 0

    def resource(self, id: str) -> bytes:
        return self._store.resource(id)


@contextmanager
def leaving_free(size: int) -> Iterator[float]:
    """Take all but `size` bytes of the card. Yields the bytes a second that the copy engine brings from the host."""
    with closing(cuda_device.CudaDevice(0)) as device:
        [host] = device.map_weights([LINK_BYTES], silent)
        copy = partial(device.upload, device.allocate(LINK_BYTES), host_bytes(host, LINK_BYTES))
        rate = LINK_BYTES / min(time_copy(device, copy) for _ in range(REPEAT))
        if (spare := device.free_bytes() - size) > 0:
            device.allocate(spare)
        yield rate


def measure_offload(name: str) -> Document:
    case, resident = CASES[name], None
    artifact = synthetic_artifact(case.model)
    if case.favoured:
        artifact = Artifact(artifact.path, artifact.directory, SkewedStore(artifact, case.favoured))
        # A model that does not fit is not calibrated, so this one keeps the default configs too.
        resident = _run(artifact, case, RuntimeOptions.of(backend="cuda", device_profile="off"))["step_seconds"]
    with leaving_free(int(case.free_gib * GIB)) as link_rate:
        run = _run(artifact, case, RuntimeOptions.of(backend="cuda"))
    return {**case._asdict(), **run, "link_bytes_per_second": link_rate, "resident_step_seconds": resident}


def _run(artifact: Artifact, case: Case, options: RuntimeOptions) -> Document:
    began, counts, ticks = perf_counter(), [], count()

    def read_counts() -> None:
        """Reading waits for the queued step, which shortens the next run. So the first run is not timed."""
        if next(ticks) in (0, 1 + REPEAT):
            counts.append(runtime.expert_counts())

    with closing(Runtime(artifact, options, read_config(artifact).vocab_size)) as runtime:
        load_seconds = perf_counter() - began
        runs = time_decode(runtime, 1, DEPTH, case.steps, 1 + REPEAT, read_counts)[1:]
        prefills = time_prefill(runtime, PROMPT_TOKENS, REPEAT - 1, lambda: None) if case.prefill else []
    step = sum(runs) / (REPEAT * case.steps)
    rates = {"decode": 1 / step} | ({"prefill": PROMPT_TOKENS / median(prefills)} if prefills else {})
    return {
        "processor": runtime.description,
        "load_seconds": load_seconds,
        "context": runtime.max_context,
        "offloaded": asdict(runtime.offloaded),
        "hit_rate": counts[-1].since(counts[0]).hit_rate,
        "step_seconds": step,
        "rates": [{"kind": kind, "tokens_per_second": rate} for kind, rate in rates.items()],
    }


if __name__ == "__main__":
    print(json.dumps(measure_offload(sys.argv[1])))
