"""Divides the time of a pass among its kernels."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from time import perf_counter

import numpy as np

from ninfer_cli.base.errors import NinferError
from ninfer_cli.engine.autotune.timing import ABTimer
from ninfer_cli.engine.autotune.trace import LaunchTrace, Recorder
from ninfer_cli.engine.autotune.workloads import Workload
from ninfer_cli.engine.cache.pools import pages_for
from ninfer_cli.evaluate.breakdown.roofline import KernelKey, work_of
from ninfer_cli.evaluate.breakdown.routing import read_routings
from ninfer_cli.evaluate.breakdown.timeline import time_steps
from ninfer_cli.ops.backend import Backend
from ninfer_cli.ops.batch import Span
from ninfer_cli.ops.cuda.backend import CudaBackend
from ninfer_cli.ops.cuda.peaks import Peaks

REPLAYS, SLOW_REPLAYS = 9, 2
SLOW_SECONDS = 0.1
"""A pass that takes longer is timed `SLOW_REPLAYS` times."""
BASELINE = ""


@dataclass(frozen=True)
class Row:
    """All the launches with one key in one pass."""

    key: KernelKey
    calls: int
    seconds: float
    bytes: int
    flops: int
    narrow: bool = False
    """Whether it multiplies operands of under 16 bits. Its limit is then only that of its bytes."""

    def is_bound_by_memory(self, peaks: Peaks) -> bool:
        return self.bytes / peaks.read_bytes_per_second >= self.flops / peaks.bf16_flops

    def limit_seconds(self, peaks: Peaks) -> float:
        return max(self.bytes / peaks.read_bytes_per_second, 0 if self.narrow else self.flops / peaks.bf16_flops)

    def share_of_limit(self, peaks: Peaks) -> float | None:
        """None if the row's work or the peak that bounds it is not known."""
        known = self.bytes and (self.is_bound_by_memory(peaks) or not self.narrow)
        return self.limit_seconds(peaks) / self.seconds if known and self.seconds else None


@dataclass(frozen=True)
class Breakdown:
    workload: Workload
    graph: bool
    """Whether the pass runs as a CUDA graph."""
    seconds: float
    """The time of the whole pass."""
    rows: list[Row]
    """The rows, slowest first."""

    @property
    def unexplained_seconds(self) -> float:
        """The time in which the GPU waits for the host's launches. A graph has none."""
        return max(self.seconds - sum(row.seconds for row in self.rows), 0.0)


class Profiler:
    """Replays a backend's latest pass on the inputs, caches and state that it left, which corrupts its sequences."""

    def __init__(self, backend: Backend, graphs: bool, shapes: Iterable[tuple[int, int]]) -> None:
        """`shapes` are (spans, tokens of each). None may have run yet, as a graph's launches cannot be recorded."""
        if not isinstance(backend, CudaBackend):
            raise NinferError("--breakdown times GPU kernels, and this run is on the CPU; leave it out, or use a GPU")
        if backend.offloader and backend.offloader.offloaded.total:
            raise NinferError("--breakdown needs all weights on the GPU; leave it out, or use a smaller model")
        self._workspace = backend.ops.workspace
        self._graphs = graphs
        self._traces = {shape: _record(backend, *shape) for shape in dict.fromkeys(shapes)}

    def break_down(self, workload: Workload) -> Breakdown:
        """`workload` describes the latest pass."""
        trace = self._traces[workload.spans, workload.tokens]
        graph = self._graphs and trace.capturable
        device = self._workspace.device
        timer = ABTimer(device, perf_counter, {BASELINE: trace}, graph)
        replays = SLOW_REPLAYS if timer.run((), 1)[0][0] > SLOW_SECONDS else REPLAYS
        seconds = float(np.median(timer.run((), replays)[0]))
        times = time_steps(device, trace, replays)
        # The timestamps lengthen a pass by a percent or two, and the card's clock drifts.
        times *= seconds / times.sum() if graph or times.sum() > seconds else 1

        routings = read_routings(self._workspace, trace, workload.spans * workload.tokens)
        works = list(work_of((step for _, step in trace.steps), workload, routings))
        by_key: dict[KernelKey, list[int]] = defaultdict(list)
        for index, work in enumerate(works):
            by_key[work.key].append(index)
        rows = []
        for key, steps in by_key.items():
            own = [works[index] for index in steps]
            moved, flops = sum(work.bytes for work in own), sum(work.flops for work in own)
            rows.append(Row(key, len(own), float(times[steps].sum()), moved, flops, any(work.narrow for work in own)))
        return Breakdown(workload, graph, seconds, sorted(rows, key=lambda row: -row.seconds))


def _record(backend: CudaBackend, spans: int, tokens: int) -> LaunchTrace:
    """A pass's launches depend only on its shape, so any tokens will do. Nothing is launched."""
    batch = [Span([0] * tokens, 0, slot, np.zeros(pages_for(tokens), np.int32), sample=True) for slot in range(spans)]
    workspace, device = backend.ops.workspace, backend.ops.workspace.device
    recorder = Recorder(device)
    workspace.device = recorder.device
    try:
        with recorder.recording() as trace:
            backend.submit(batch)()
    finally:
        workspace.device = device
    assert trace.steps, "the shape already has a graph"
    return trace
