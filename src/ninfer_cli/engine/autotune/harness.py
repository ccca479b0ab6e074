"""A slice of a model, loaded so that any of its scenes can be run with any candidates."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import TypeAlias

import numpy as np

from ninfer_cli.base.progress import Progress
from ninfer_cli.base.units import MIB
from ninfer_cli.engine.autotune.outputs import matches, read_output
from ninfer_cli.engine.autotune.plan import Survey, Target
from ninfer_cli.engine.autotune.timing import Clock, Race
from ninfer_cli.engine.autotune.trace import Launch, Recorder, Tape
from ninfer_cli.engine.autotune.workloads import Scene
from ninfer_cli.engine.cache.pools import pages_for
from ninfer_cli.gpu.device import Device, Kernel
from ninfer_cli.model import build_model
from ninfer_cli.ops.batch import PAGE_TOKENS, Batch, Span
from ninfer_cli.ops.cuda.backend import CudaBackend
from ninfer_cli.ops.cuda.peaks import READ_ROUNDS, READ_THREADS, VECTOR_BYTES
from ninfer_cli.ops.cuda.runtime.dispatch import Table
from ninfer_cli.ops.protocol import Floats

Lineup: TypeAlias = Mapping[Target, str]
"""The targets that do not take their default."""

CONTEXT_BYTES = 512 * MIB
"""The most KV cache that contexts are read from. Longer ones are cut, and those of a batch overlap."""
COLD_BYTES = 256 * MIB
"""Twice the largest L2: a pass that reads this much finds nothing there from the pass before."""


class Rig:
    """Scenes only read the pages of their contexts, and write to others, so no candidate can spoil them."""

    def __init__(
        self, device: Device, clock: Clock, survey: Survey, targets: Sequence[Target], table: Table, progress: Progress
    ) -> None:
        """`table` has the routes of everything but the targets."""
        self._device = device
        self._clock = clock
        self._limits = limits = survey.limits
        self._targets = targets
        self._recorder = Recorder(device)
        self._backend = backend = CudaBackend(self._recorder.device, limits, graphs=False, routes=table)
        self._seeds = count(1)
        backend.routes.watcher = self._recorder.note_pick

        model = build_model(survey.model.artifact, self._recorder.ops(backend))
        for place in range(max(len(target.candidates) for target in targets)):  # for every kernel and all scratch
            self._field({target: list(target.candidates)[place % len(target.candidates)] for target in targets})
            plan = backend.plan(model)
        wanted = max(scene.spans * scene.context for target in targets for scene in target.course.scenes) // PAGE_TOKENS
        self._context_pages = min(wanted, CONTEXT_BYTES // plan.page) if plan.page else wanted
        backend.start(self._context_pages + max(limits.slots, pages_for(limits.pass_tokens)), progress)
        self._fill_contexts()
        self._flush = self._plan_flush(min(survey.model.other_bytes, COLD_BYTES - survey.model.layer_bytes))

    def tape(self, scene: Scene, lineup: Lineup) -> Tape:
        """A pass as it is timed. It can be played while the scene is the last that the rig was given."""
        tape = self._record(self._batch(scene), lineup)
        tape.steps[:0] = [(None, launch) for launch in self._flush]
        return tape

    def race(self, scene: Scene, tapes: Mapping[str, Tape]) -> Race:
        self._backend.workspace.clear_states()
        self._record(self._batch(scene), {})  # puts the scene's inputs back
        return Race(self._device, self._clock, tapes)

    def agrees(self, scene: Scene, target: Target, name: str, lineup: Lineup) -> bool:
        """Whether a candidate writes what the default does.

        It goes first, on tokens that no pass has had, so that whatever it fails to write cannot be right.
        """
        batch = self._batch(replace(scene, draws=False), next(self._seeds))
        actual, expected = (
            self._output(scene, batch, target, {**lineup, target: choice}) for choice in (name, target.default)
        )
        return matches(actual, expected)

    def _output(self, scene: Scene, batch: Batch, target: Target, lineup: Lineup) -> Floats:
        """That of the target's first call, up to which every lineup computes the same."""
        self._backend.workspace.clear_states()
        if scene.draws:
            self._field(lineup)
            return self._backend.logits(batch)
        tape = self._record(batch, lineup)
        _, end, result = next(call for call in tape.results if call[0] == (target.operation, target.band))
        Tape(tape.steps[:end]).play(self._device)
        return read_output(self._device, result)

    def _field(self, lineup: Lineup) -> None:
        picked = self._backend.routes.picked
        for target in self._targets:
            picked[target.operation, target.band] = target.candidates[lineup.get(target, target.default)]

    def _record(self, batch: Batch, lineup: Lineup) -> Tape:
        self._field(lineup)
        with self._recorder.recording() as tape:
            self._backend.submit(batch)()
        return tape

    def _batch(self, scene: Scene, seed: int = 0) -> Batch:
        ids = np.random.default_rng(seed).integers(self._limits.tokenizer_size, size=(scene.spans, scene.tokens))
        old, new = min(scene.context // PAGE_TOKENS, self._context_pages), pages_for(scene.tokens)
        read = np.arange(scene.spans * old).reshape(scene.spans, old) % max(self._context_pages, 1)
        written = self._context_pages + np.arange(scene.spans * new).reshape(scene.spans, new)
        pages = np.concatenate([read, written], axis=1).astype(np.int32)
        return [Span(ids[n].tolist(), old * PAGE_TOKENS, n, pages[n], scene.draws) for n in range(scene.spans)]

    def _fill_contexts(self) -> None:
        """With the keys and values of many short prompts, which cost less than one long one."""
        random, chunk = np.random.default_rng(0), self._limits.pass_tokens
        self._field({})
        for first in range(0, self._context_pages, pages_for(chunk)):
            pages = np.arange(first, min(first + pages_for(chunk), self._context_pages), dtype=np.int32)
            ids = random.integers(self._limits.tokenizer_size, size=len(pages) * PAGE_TOKENS).tolist()
            for start in range(0, len(ids), chunk):
                self._backend.submit([Span(ids[start : start + chunk], start, 0, pages)])()

    def _plan_flush(self, size: int) -> list[Launch]:
        """A read that stands for the layers left out, so that L2 holds as little as it does for the whole model."""
        size = size // MIB * MIB
        if size <= 0:
            return []
        buffer = self._device.allocate(size)
        self._device.clear(buffer, size)
        grid = (size // (READ_THREADS * READ_ROUNDS * VECTOR_BYTES), 1, 1)
        return [Launch(Kernel.of("memory/read", READ_THREADS, ROUNDS=READ_ROUNDS), grid, (buffer, buffer), False)]
