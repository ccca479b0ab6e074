"""The overlap scheduler: queues the next pass while the current one runs, and reads the results."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ninfer_cli.engine.schedule.admission import SequenceManager
from ninfer_cli.engine.schedule.constraints import constrain, is_constrained
from ninfer_cli.engine.schedule.scheduler import Pass, Scheduler
from ninfer_cli.engine.schedule.sequence import Sequence
from ninfer_cli.engine.spec.adaptive import AdaptiveDraftLength, StepShape
from ninfer_cli.engine.spec.runner import DrafterRunner
from ninfer_cli.ops.backend import Backend
from ninfer_cli.ops.batch import NOT_FINITE, Batch, Logprobs
from ninfer_cli.ops.readout import ReadoutResult


@dataclass
class _Queued:
    work: Pass
    tokens: Callable[[], list[Any]]
    """Waits for one token per sampling sequence, or in a speculative round a list of tokens for each."""
    logprobs: Callable[[], list[Logprobs | None]]
    readouts: Callable[[], list[ReadoutResult]]


@dataclass
class OverlapScheduler:
    """Nothing is queued behind a speculative round: the drafting that follows it hides the host's time."""

    backend: Backend
    manager: SequenceManager
    scheduler: Scheduler
    drafter: DrafterRunner | None
    adaptive: AdaptiveDraftLength | None
    queued: deque[_Queued] = field(default_factory=deque)

    def step(self) -> list[tuple[Sequence, int]]:
        if self.adaptive:
            self.adaptive.begin_step()
        self.manager.admit()
        if not self.queued and not self._queue_next():
            self.manager.poll_disk(idle=True)
            return []
        delivered = self._finish_pass()
        self.manager.poll_disk()
        return delivered

    def read_queued(self) -> None:
        """Read the backend's outstanding results, and keep them for `step`."""
        for queued in self.queued:
            queued.tokens, queued.logprobs = queued.tokens().copy, queued.logprobs().copy
            queued.readouts = queued.readouts().copy

    def feed_last_token(self, sequence: Sequence) -> None:
        """Queue the step that plain decoding would have run ahead, if drafts kept a lone sequence from it.

        The next turn then resumes at the same token, and so is rounded in the same way.
        """
        alone = self.manager.running == [sequence] and not self.queued
        if alone and sequence.decoding and sequence.cached > sequence.given and not sequence.pause_after:
            sequence.drafts, sequence.ngram = 0, None
            self._queue_next()

    def _finish_pass(self) -> list[tuple[Sequence, int]]:
        current = self.queued[0]
        if len(self.queued) == 1 and self._may_look_ahead(current.work):
            self._queue_next()
        tokens, logprobs, readouts = current.tokens(), current.logprobs(), current.readouts()
        self.queued.popleft()
        if self.adaptive:
            _report(self.adaptive, current.work, tokens)
        return self.scheduler.deliver(current.work, tokens, logprobs, readouts)

    def _may_look_ahead(self, current: Pass) -> bool:
        """Queueing a pass early hides the host's time, but must not delay a token.

        Queueing a prefill is slow, so only another prefill hides it. The first decode pass after a prompt may be slow
        too, as it can have a new shape. A caller who may want to pause must see a token before the next is sampled.
        """
        if current.round or any(sequence.pause_after for sequence in current.sampled):
            return False
        return not current.ends_prompt if current.prefill else not self.scheduler.prefill_is_next()

    def _queue_next(self) -> bool:
        work = self.scheduler.next_pass(ahead=bool(self.queued))
        if work is None:
            return False
        self.manager.commit()
        tokens = self._submit(work)
        wants_logprobs = any(sequence.sampling.top_logprobs is not None for sequence in work.sampled)
        logprobs = self.backend.logprobs() if wants_logprobs else list
        readouts = self.backend.readouts() if work.prefill and any(span.readout for span in work.batch) else list
        self.queued.append(_Queued(work, tokens, logprobs, readouts))
        if self.drafter:
            self.drafter.follow(work)
        if work.prefill:
            for sequence in work.sequences:
                self.manager.save_if_due(sequence)
        return True

    def _submit(self, work: Pass) -> Callable[[], list[Any]]:
        if is_constrained(work):
            return self.backend.submit_constrained(work.batch, partial(self._constrain, work), bool(work.round))
        return self.backend.verify(work.batch) if work.round else self.backend.submit(work.batch)

    def _constrain(self, work: Pass) -> Batch:
        """Compute a pass's masks while its layers run. They may depend on the tokens of the pass before."""
        for earlier in self.queued:
            if any(sequence.matcher for sequence in earlier.work.sampled):
                self.read_queued()
                for sequence, token in zip(earlier.work.sampled, earlier.tokens(), strict=True):
                    if sequence.matcher and sequence in work.sampled and token != NOT_FINITE:
                        sequence.matcher.expect(token)
        return constrain(work, self.backend.read_drafts)


def _report(adaptive: AdaptiveDraftLength, work: Pass, tokens: list[Any]) -> None:
    """Report a finished pass. N-gram drafts are left out, as they say nothing about the drafter."""
    length, proposed = (work.round.length, work.round.proposed) if work.round else (0, [])
    timed = not work.prefill and not any(drafts.from_ngram for drafts in proposed)
    adaptive.end_step(
        StepShape(len(work.batch), length, work.proposals) if timed else None,
        [(len(drafts.tokens), len(tokens[at]) - 1) for at, drafts in enumerate(proposed) if not drafts.from_ngram],
    )
