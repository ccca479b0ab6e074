"""Loads a few layers of a model, so that any workload can be timed, and its output checked, with any candidates."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from ninfer_cli.base.memory import MIB
from ninfer_cli.base.progress import Progress
from ninfer_cli.engine.autotune.plan import TuningPlan, TuningTarget
from ninfer_cli.engine.autotune.timing import ABTimer, Clock
from ninfer_cli.engine.autotune.trace import Launch, LaunchTrace, Recorder
from ninfer_cli.engine.autotune.workloads import Workload
from ninfer_cli.engine.cache.pools import pages_for
from ninfer_cli.gpu.device import Device, Kernel, Pointer
from ninfer_cli.model import build_model
from ninfer_cli.ops.batch import PAGE_TOKENS, Batch, Span
from ninfer_cli.ops.cuda.backend import CudaBackend
from ninfer_cli.ops.cuda.gemm.launch import Hidden
from ninfer_cli.ops.cuda.peaks import READ_ROUNDS, READ_THREADS, VECTOR_BYTES
from ninfer_cli.ops.cuda.runtime.dispatch import DispatchTable
from ninfer_cli.ops.cuda.runtime.workspace import Rows
from ninfer_cli.ops.protocol import Floats

Choices: TypeAlias = Mapping[TuningTarget, str]
"""The candidate's name for each target that does not use its default."""

CONTEXT_BYTES = 512 * MIB
"""The most KV cache for contexts. Longer contexts are cut, and those of a batch share pages."""
COLD_BYTES = 256 * MIB
"""A pass that reads this much, twice the largest L2, finds nothing in L2 from the pass before."""
CHECKED_TOKENS = 64
"""How many of a pass's last tokens are compared. That is where a partial tile would be."""
ROW_ERROR = 0.02
"""The tolerance as a share of a row's norm. bf16 rounding reaches 0.008 when cuBLAS computes a SwiGLU's inputs."""
VALUE_ERROR = 0.04
"""The tolerance for one value, as a share of its row's largest."""


class Harness:
    """Workloads only read their contexts' pages and write to others, so no candidate can corrupt a context."""

    def __init__(
        self,
        device: Device,
        clock: Clock,
        tuning: TuningPlan,
        targets: Sequence[TuningTarget],
        table: DispatchTable,
        progress: Progress,
    ) -> None:
        """`table` has the configs of everything but the targets."""
        self._device = device
        self._clock = clock
        self._config = config = tuning.config
        self._targets = targets
        self._recorder = Recorder(device)
        self._backend = backend = CudaBackend.on(self._recorder.device, config, graphs=False, table=table)
        self._seeds = count(1)
        backend.ops.dispatcher.watcher = self._recorder.note_pick

        model = build_model(tuning.model.artifact, self._recorder.ops(backend.ops))
        for position in range(max(len(target.candidates) for target in targets)):  # for every kernel and all scratch
            self._apply({target: list(target.candidates)[position % len(target.candidates)] for target in targets})
            plan = backend.plan(model)
        workloads = (workload for target in targets for workload in target.workload_set.workloads)
        wanted = max(workload.spans * workload.context for workload in workloads) // PAGE_TOKENS
        self._context_pages = min(wanted, CONTEXT_BYTES // plan.page) if plan.page else wanted
        backend.start(self._context_pages + max(config.slots, pages_for(config.pass_tokens)), progress)
        self._fill_contexts()
        self._flush = self._plan_flush(min(tuning.model.other_bytes, COLD_BYTES - tuning.model.layer_bytes))

    def trace(self, workload: Workload, choices: Choices) -> LaunchTrace:
        """Trace a pass for timing. The trace is valid until the harness is given another workload."""
        trace = self._record(self._batch(workload), choices)
        trace.steps[:0] = [(None, launch) for launch in self._flush]
        return trace

    def timer(self, workload: Workload, traces: Mapping[str, LaunchTrace]) -> ABTimer:
        self._backend.ops.workspace.clear_states()
        self._record(self._batch(workload), {})  # puts the workload's inputs back
        return ABTimer(self._device, self._clock, traces)

    def agrees(self, workload: Workload, target: TuningTarget, name: str, choices: Choices) -> bool:
        """Whether a candidate's output matches the default's.

        The candidate runs first, on fresh tokens, so that no stale value can pass for one that it failed to write.
        """
        batch = self._batch(replace(workload, samples=False), next(self._seeds))
        actual, expected = (
            self._output(workload, batch, target, {**choices, target: choice}) for choice in (name, target.default)
        )
        return matches(actual, expected)

    def _output(self, workload: Workload, batch: Batch, target: TuningTarget, choices: Choices) -> Floats:
        """The output of the target's first call, before which all candidates compute the same."""
        self._backend.ops.workspace.clear_states()
        if workload.samples:
            self._apply(choices)
            return self._backend.logits(batch)
        trace = self._record(batch, choices)
        _, end, result = next(call for call in trace.results if call[0] == (target.operation, target.bucket))
        LaunchTrace(trace.steps[:end]).play(self._device)
        return read_output(self._device, result)

    def _apply(self, choices: Choices) -> None:
        picked = self._backend.ops.dispatcher.picked
        for target in self._targets:
            picked[target.operation, target.bucket] = target.candidates[choices.get(target, target.default)]

    def _record(self, batch: Batch, choices: Choices) -> LaunchTrace:
        self._apply(choices)
        with self._recorder.recording() as trace:
            self._backend.submit(batch)()
        return trace

    def _batch(self, workload: Workload, seed: int = 0) -> Batch:
        ids = np.random.default_rng(seed).integers(self._config.tokenizer_size, size=(workload.spans, workload.tokens))
        old, new = min(workload.context // PAGE_TOKENS, self._context_pages), pages_for(workload.tokens)
        read = np.arange(workload.spans * old).reshape(workload.spans, old) % max(self._context_pages, 1)
        written = self._context_pages + np.arange(workload.spans * new).reshape(workload.spans, new)
        pages = np.concatenate([read, written], axis=1).astype(np.int32)
        return [Span(ids[n].tolist(), old * PAGE_TOKENS, n, pages[n], workload.samples) for n in range(workload.spans)]

    def _fill_contexts(self) -> None:
        """Fill the contexts with the KV of many short prompts, which cost less than one long one."""
        random, chunk = np.random.default_rng(0), self._config.pass_tokens
        self._apply({})
        for first in range(0, self._context_pages, pages_for(chunk)):
            pages = np.arange(first, min(first + pages_for(chunk), self._context_pages), dtype=np.int32)
            ids = random.integers(self._config.tokenizer_size, size=len(pages) * PAGE_TOKENS).tolist()
            for start in range(0, len(ids), chunk):
                self._backend.submit([Span(ids[start : start + chunk], start, 0, pages)])()

    def _plan_flush(self, size: int) -> list[Launch]:
        """A read that stands for the omitted layers, so that L2 is as cold as it is with the whole model."""
        size = size // MIB * MIB
        if size <= 0:
            return []
        buffer = self._device.allocate(size)
        self._device.clear(buffer, size)
        grid = (size // (READ_THREADS * READ_ROUNDS * VECTOR_BYTES), 1, 1)
        return [Launch(Kernel.of("memory/read", READ_THREADS, ROUNDS=READ_ROUNDS), grid, (buffer, buffer), False)]


def read_output(device: Device, result: object) -> Floats:
    """Download the result of a call of `Ops`, as [tokens, values]."""
    if isinstance(result, Hidden):
        width = result.normed.width
        return _read(device, result.residual, result.normed.tokens, width, width, np.float32)
    if isinstance(result, Rows):
        return _read(device, result.pointer, result.tokens, result.width, result.stride, ml_dtypes.bfloat16)
    assert isinstance(result, list)
    return np.concatenate([read_output(device, part) for part in result], axis=1)


def matches(actual: Floats, expected: Floats) -> bool:
    """Whether two outputs differ only by rounding. A value that is not finite, in either, is a mismatch."""
    if not (np.isfinite(actual).all() and np.isfinite(expected).all()):
        return False
    with np.errstate(over="ignore"):
        error = actual - expected
        rows_agree = np.linalg.norm(error, axis=1) <= ROW_ERROR * np.linalg.norm(expected, axis=1)
    values_agree = np.abs(error).max(axis=1) <= VALUE_ERROR * np.abs(expected).max(axis=1)
    return bool((rows_agree & values_agree).all())


def _read(device: Device, pointer: Pointer, tokens: int, width: int, stride: int, dtype: DTypeLike) -> Floats:
    count, item = min(tokens, CHECKED_TOKENS), np.dtype(dtype).itemsize
    rows = np.empty((count, stride), dtype)
    data = rows.reshape(-1).view(np.uint8)[: ((count - 1) * stride + width) * item]
    device.download(data, pointer + (tokens - count) * stride * item)
    device.mark()()
    return rows[:, :width].astype(np.float32)
