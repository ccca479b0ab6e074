"""Times each kernel of a pass. With PDL kernels overlap, so a kernel's time is what the pass saves without it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import ceil
from time import perf_counter

import numpy as np

from ninfer_cli.base.errors import NinferError
from ninfer_cli.engine.autotune.timing import ABTimer
from ninfer_cli.engine.autotune.trace import LaunchTrace, Recorder
from ninfer_cli.engine.autotune.workloads import Workload
from ninfer_cli.engine.cache.pools import pages_for
from ninfer_cli.evaluate.breakdown.roofline import CUBLAS, KernelKey, work_of
from ninfer_cli.ops.backend import Backend
from ninfer_cli.ops.batch import Span
from ninfer_cli.ops.cuda.backend import CudaBackend
from ninfer_cli.ops.cuda.peaks import Peaks

ROUNDS, SLOW_ROUNDS = 4, 2
"""Rounds of timing a trace with and without a kernel. The counts are even, so each goes first as often."""
SLOW_SECONDS = 0.03
"""A trace that takes longer gets `SLOW_ROUNDS`."""
WHOLE_ROUNDS = 2
EXCERPT_SECONDS = 0.02
"""If a pass takes longer, only its leading layers are replayed for each kernel."""
BASELINE = ""


@dataclass(frozen=True)
class Row:
    """All the launches with one key in one pass."""

    key: KernelKey
    calls: int
    seconds: float
    """Noise can make the time negative for a kernel that takes microseconds."""
    bytes: int
    flops: int

    def is_bound_by_memory(self, peaks: Peaks) -> bool:
        return self.bytes / peaks.read_bytes_per_second >= self.flops / peaks.bf16_flops

    def limit_seconds(self, peaks: Peaks) -> float:
        return max(self.bytes / peaks.read_bytes_per_second, self.flops / peaks.bf16_flops)

    def share_of_limit(self, peaks: Peaks) -> float | None:
        return self.limit_seconds(peaks) / self.seconds if self.seconds > 0 and self.bytes else None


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
        return self.seconds - sum(row.seconds for row in self.rows)


class Profiler:
    """Replays a backend's latest pass on the inputs, caches and state that it left, which corrupts its sequences."""

    def __init__(self, backend: Backend, graphs: bool, shapes: Iterable[tuple[int, int]]) -> None:
        """`shapes` are (spans, tokens of each). None may have run yet, as a graph's launches cannot be recorded."""
        if not isinstance(backend, CudaBackend):
            raise NinferError("--breakdown times GPU kernels, and this run is on the CPU; leave it out, or use a GPU")
        if backend.offloader and backend.offloader.offloaded.total:
            raise NinferError("--breakdown needs all weights on the GPU; leave it out, or use a smaller model")
        self._device = backend.ops.device
        self._graphs = graphs
        self._traces = {shape: _record(backend, *shape) for shape in dict.fromkeys(shapes)}

    def break_down(self, workload: Workload) -> Breakdown:
        """`workload` describes the latest pass."""
        trace = self._traces[workload.spans, workload.tokens]
        graph = self._graphs and trace.capturable
        works = list(work_of((step for _, step in trace.steps), workload))
        keys = [work.key for work in works]
        whole, _ = ABTimer(self._device, perf_counter, {BASELINE: trace}, graph).run((), WHOLE_ROUNDS)
        seconds = float(np.median(whole))

        # Where a step is left out, the next reads what some other layer left in that buffer, which is as good. But
        # logits share the layers' buffer, and read as bf16 they hold NaNs. So the head is replayed apart.
        head = _head_start(keys)
        excerpt = _excerpt_length(keys[:head], EXCERPT_SECONDS / seconds)
        saved: dict[KernelKey, float] = {}
        for part, replayed in ((slice(head, None), slice(head, None)), (slice(head), slice(excerpt))):
            calls, replayed_calls = Counter(keys[part]), Counter(keys[replayed])
            for key, saving in self._savings(LaunchTrace(trace.steps[replayed]), keys[replayed], graph).items():
                saved[key] = saved.get(key, 0.0) + saving * calls[key] / replayed_calls[key]

        rows = []
        for key in sorted(saved, key=saved.__getitem__, reverse=True):
            own = [work for work in works if work.key == key]
            moved, flops = sum(work.bytes for work in own), sum(work.flops for work in own)
            rows.append(Row(key, len(own), saved[key], moved, flops))
        return Breakdown(workload, graph, seconds, rows)

    def _savings(self, trace: LaunchTrace, keys: Sequence[KernelKey], graph: bool) -> dict[KernelKey, float]:
        """The seconds saved by omitting each key. The baseline runs first, and fills the others' input buffers."""
        kinds = dict.fromkeys(keys)
        traces = {BASELINE: trace}
        for kind in kinds:
            traces[str(kind)] = LaunchTrace([step for step, key in zip(trace.steps, keys, strict=True) if key != kind])
        timer = ABTimer(self._device, perf_counter, traces, graph)
        [seconds], _ = timer.run((), 1)
        rounds = SLOW_ROUNDS if seconds > SLOW_SECONDS else ROUNDS
        return {kind: float(np.median(timer.run([str(kind)], rounds)[1][str(kind)])) for kind in kinds}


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


def _head_start(keys: Sequence[KernelKey]) -> int:
    """The index of the LM head's first step. MoE routers make logits too, but the head's come last."""
    first = keys.index(next(key for key in reversed(keys) if key.makes_logits))
    return first - 1 if keys[first].kernel == CUBLAS else first  # with the step that dequantises for it


def _excerpt_length(keys: Sequence[KernelKey], share: float) -> int:
    """How many steps to replay: `share` of them, or enough to include every key and the step after it."""
    every_key = max(map(keys.index, set(keys))) + 2
    return min(max(ceil(share * len(keys)), every_key), len(keys))
