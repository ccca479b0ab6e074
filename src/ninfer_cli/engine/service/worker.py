"""Runs many requests at once, on the one thread that owns a runtime."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from queue import SimpleQueue

from ninfer_cli.base.errors import GpuError, NinferError
from ninfer_cli.engine.request.reply import Reply, ReplyDelta
from ninfer_cli.engine.runtime import Occupancy, Runtime, Sequence
from ninfer_cli.engine.service.job import Event, Job, PromptProgress
from ninfer_cli.engine.spec.config import Acceptance
from ninfer_cli.ops.batch import NOT_FINITE

StepOutputs = list[tuple[Job, Event | Exception]]
"""The events of one step. An `Outcome` or an exception is the last event of its job."""


class OverloadedError(NinferError):
    """Every slot is taken and the queue is full."""


class QueueTimeoutError(NinferError):
    """A job waited too long for its turn."""


@dataclass
class Totals:
    steps: int = 0
    prompt_tokens: int = 0
    """Tokens of the prompts that have been admitted, the cached ones included."""
    cached_tokens: int = 0
    prefilled_tokens: int = 0
    """Prompt tokens computed so far."""
    generated_tokens: int = 0
    draft_rounds: int = 0
    """Counts one for each sequence that had drafts in a step."""
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    expert_lookups: int = 0
    expert_misses: int = 0
    """The two are the fields of `ExpertCounts`."""


@dataclass(frozen=True)
class ServiceStats:
    """The service's state between two steps."""

    totals: Totals
    occupancy: Occupancy
    running: dict[int, Job]
    """The running jobs, by slot."""
    longest_wait: float


class Service:
    """Any thread may call `submit`, `cancel`, `stats` and `stop`. `run` calls `publish`, at most once a step."""

    def __init__(
        self, runtime: Runtime, publish: Callable[[StepOutputs], None], *, max_pending: int, pending_seconds: float
    ) -> None:
        self.capacity = runtime.slots + max_pending
        self.working_since: float | None = None
        """When the present step began, by `time.monotonic`. None while asleep."""
        self._runtime = runtime
        self._publish = publish
        self._pending_seconds = pending_seconds
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._admission = threading.Lock()
        self._open: set[Job] = set()
        self._replies: dict[Sequence, tuple[Job, Reply]] = {}
        self._before_output: dict[Job, Sequence] = {}
        self._outputs: StepOutputs = []
        self._totals = Totals()
        self._stopping = False
        runtime.set_wakeup(self._wake)

    def submit(self, jobs: list[Job]) -> None:
        """Queue all of the jobs, or none."""
        with self._admission:
            if len(self._open) + len(jobs) > self.capacity:
                raise OverloadedError(f"the server has its limit of {self.capacity} requests; try again shortly")
            self._open.update(jobs)
        self._commands.put(partial(self._begin, jobs))

    def cancel(self, job: Job) -> None:
        """Drop a job before the next step, if it has not ended. Nothing is published about that."""
        self._commands.put(partial(self._end, job))

    def stats(self) -> Future[ServiceStats]:
        answer: Future[ServiceStats] = Future()
        self._commands.put(partial(self._answer, answer))
        return answer

    def stop(self) -> None:
        self._stopping = True
        self._wake()

    def run(self) -> None:
        """Work until stopped. If this raises, the runtime is of no more use."""
        while not self._stopping:
            if not self._runtime.busy:
                self.working_since = None
                self._commands.get()()
            self.working_since = time.monotonic()
            for _ in range(self._commands.qsize()):
                self._commands.get()()
            if self._runtime.busy:
                self._step()
            if self._outputs:
                self._publish(self._outputs)
                self._outputs = []
            self._runtime.poll()
        self.working_since = None

    def _wake(self) -> None:
        self._commands.put(lambda: None)

    def _begin(self, jobs: list[Job]) -> None:
        for job in jobs:
            try:
                job.reply = reply = Reply(self._runtime, job.request)
            except Exception as error:
                self._fail(job, error)
            else:
                self._replies[reply.sequence] = job, reply
                self._before_output[job] = reply.sequence

    def _step(self) -> None:
        began = time.perf_counter()
        sampled = self._runtime.step()
        now = time.perf_counter()
        self._totals.steps += 1
        for job, sequence in list(self._before_output.items()):
            self._follow_prompt(job, sequence, began, now)
        for sequence, token_id in sampled:
            if sequence in self._replies:  # Its reply may have ended at an earlier token of this step.
                self._take(*self._replies[sequence], token_id, now)

    def _follow_prompt(self, job: Job, sequence: Sequence, began: float, now: float) -> None:
        if not sequence.started:
            if now - job.submitted > self._pending_seconds:
                waited = f"the request waited {self._pending_seconds:g} s for its turn; try again later"
                self._fail(job, QueueTimeoutError(waited))
            return
        total = len(job.request.prompt.token_ids)
        if job.started is None:
            job.started = began
            job.cached = job.processed = sequence.reused
            self._totals.prompt_tokens += total
            self._totals.cached_tokens += job.cached
        elif sequence.processed <= job.processed:
            return
        self._totals.prefilled_tokens += sequence.processed - job.processed
        job.processed = sequence.processed
        self._outputs.append((job, PromptProgress(total, job.cached, job.processed, now - job.started)))

    def _take(self, job: Job, reply: Reply, token_id: int, now: float) -> None:
        job.last_token = now
        if job.first_token is None:
            job.first_token = now
            del self._before_output[job]
            if job.request.readout and token_id != NOT_FINITE:
                self._outputs.append((job, ReplyDelta(readout=reply.sequence.readout_result)))
        try:
            pieces = reply.take(token_id)
        except Exception as error:
            self._fail(job, error)
            return
        self._count_drafts(job, reply.sequence.acceptance)
        for piece in pieces:
            job.generated += len(piece.token_ids)
            self._totals.generated_tokens += len(piece.token_ids)
            self._outputs.append((job, piece))
        if reply.finish_reason is not None:
            self._end(job)
            self._outputs.append((job, job.outcome()))

    def _count_drafts(self, job: Job, acceptance: Acceptance) -> None:
        self._totals.draft_rounds += acceptance.rounds - job.draft_rounds
        self._totals.drafted_tokens += acceptance.drafted - job.drafted
        self._totals.accepted_tokens += acceptance.accepted - job.accepted
        job.draft_rounds, job.drafted, job.accepted = acceptance.rounds, acceptance.drafted, acceptance.accepted

    def _fail(self, job: Job, error: Exception) -> None:
        if isinstance(error, GpuError):
            raise error
        self._end(job)
        self._outputs.append((job, error))

    def _end(self, job: Job) -> None:
        with self._admission:
            self._open.discard(job)
        self._before_output.pop(job, None)
        if job.reply is not None and job.reply.sequence in self._replies:
            del self._replies[job.reply.sequence]
            self._runtime.release(job.reply.sequence)

    def _answer(self, answer: Future[ServiceStats]) -> None:
        if answer.set_running_or_notify_cancel():
            running = {sequence.slot: self._replies[sequence][0] for sequence in self._runtime.sequences()}
            now = time.perf_counter()
            wait = max((now - job.submitted for job in self._before_output if job.started is None), default=0)
            lookups, misses = self._runtime.expert_counts()
            totals = replace(self._totals, expert_lookups=lookups, expert_misses=misses)
            answer.set_result(ServiceStats(totals, self._runtime.occupancy(), running, wait))
