"""A loaded model that turns token ids into token ids."""

import logging
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from ninfer_cli.artifact.container import Artifact
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.progress import Progress, silent
from ninfer_cli.engine.lengths import check_length
from ninfer_cli.engine.memory import fit_model
from ninfer_cli.engine.options import RuntimeOptions
from ninfer_cli.engine.pools import pages_for
from ninfer_cli.engine.processors import MakeBackend, open_processor
from ninfer_cli.engine.scheduler import Pass, Scheduler, Sequence
from ninfer_cli.model import read_config
from ninfer_cli.ops.batch import Sampling, Span
from ninfer_cli.ops.protocol import Floats
from ninfer_cli.ops.reference import ReferenceBackend

__all__ = ["Runtime", "RuntimeOptions", "Sequence"]

log = logging.getLogger("ninfer")


class Runtime:
    """Add sequences, call `step` for their tokens, and release each one when done. Stops are the caller's job.

    One thread at a time may use it.
    """

    def __init__(
        self,
        artifact: Artifact,
        options: RuntimeOptions,
        public_tokens: int,
        progress: Progress = silent,
        make_backend: MakeBackend | None = None,
    ) -> None:
        config = read_config(artifact).decoder
        if not 0 < public_tokens <= config.vocab_size:
            raise NinferError(
                f"the tokenizer has {public_tokens:,} tokens but the model scores {config.vocab_size:,}; "
                "download or convert it again"
            )
        processor = open_processor(options, artifact, progress, make_backend)
        undo = processor.close
        try:
            layout = fit_model(artifact, processor, options, config.native_context, public_tokens)
            undo = layout.backend.close
            if processor.no_gpu:
                log.warning("running on the CPU: %s", processor.no_gpu)
            if layout.context > config.native_context:
                log.warning(
                    "a context of %s tokens is past the %s that the model was trained for; expect worse answers there",
                    f"{layout.context:,}",
                    f"{config.native_context:,}",
                )
            layout.backend.start(layout.pages, progress)
        except BaseException:
            undo()
            raise

        self.backend = layout.backend
        self.description = layout.backend.description
        self.plan = layout.plan
        self.max_context = layout.context
        self.kv_pages = layout.pages
        self.prefill_chunk = layout.limits.pass_tokens
        self.kv_dtype = options.kv_dtype
        self.public_tokens = public_tokens
        self.vocab_size = config.vocab_size
        self._scheduler = Scheduler(options.slots, layout.pages, self.prefill_chunk, layout.context)
        self._queued: deque[tuple[Pass, Callable[[], list[int]]]] = deque()
        self._closed = False

    @property
    def kv_storage(self) -> str:
        """What the KV cache really holds: the reference leaves an unquantised one in fp32."""
        return "fp32" if self.kv_dtype == "bf16" and isinstance(self.backend, ReferenceBackend) else self.kv_dtype

    def add(self, prompt_ids: Iterable[int], sampling: Sampling, limit: int) -> Sequence:
        """Queue a prompt for at most `limit` draws, or as many as the context has room for."""
        self._check_open()
        prompt = self._valid_ids(prompt_ids)
        check_length(len(prompt), self.max_context, spare=1)
        return self._scheduler.add(prompt, sampling, limit)

    def extend(self, sequence: Sequence, forced_ids: Iterable[int], limit: int) -> None:
        """Append tokens to a sequence that has delivered its limit, and allow `limit` more draws, cut likewise."""
        self._scheduler.extend(sequence, self._valid_ids(forced_ids), limit)

    def release(self, sequence: Sequence) -> None:
        """Free a sequence's slot and pages, at any time. It delivers nothing more."""
        self._scheduler.release(sequence)

    def step(self) -> list[tuple[Sequence, int]]:
        """Wait for one pass, and return the tokens that it drew, if any. `NOT_FINITE` ends its sequence."""
        self._check_open()
        for sequence in self._scheduler.admit():
            self.backend.open_slot(sequence.slot, sequence.sampling)
        if not self._queued and not self._queue_next():
            return []
        current, wait = self._queued[0]
        if len(self._queued) == 1 and self._may_look_ahead(current):
            self._queue_next()
        tokens = wait()
        self._queued.popleft()
        return self._scheduler.deliver(current, tokens)

    def logits(self, token_ids: Iterable[int]) -> Floats:
        """[tokens, vocab_size], unmasked: row t scores what follows tokens 0 to t. It needs a free slot."""
        ids = self._valid_ids(token_ids)
        with self.borrow(ids) as span:
            logits = np.empty((len(ids), self.vocab_size), np.float32)
            for start in range(0, len(ids), self.prefill_chunk):
                end = min(start + self.prefill_chunk, len(ids))
                logits[start:end] = self.backend.logits([span(start, end)])
        return logits

    @contextmanager
    def borrow(self, token_ids: Iterable[int]) -> Iterator[Callable[[int, int], Span]]:
        """Hold a slot and pages for tokens that the caller runs itself. Gives their `Span` from a start to an end."""
        self._check_open()
        ids = self._valid_ids(token_ids)
        check_length(len(ids), self.max_context, spare=0)
        slots, pages = self._scheduler.slots, self._scheduler.pages
        if not slots.free or pages.free < pages_for(len(ids)):
            raise NinferError("the model is busy generating; finish or close that before asking for logits")
        self._read_queued()
        [slot], table = slots.take(1), np.array(pages.take(pages_for(len(ids))), np.int32)
        try:
            yield lambda start, end: Span(ids[start:end], start, slot, table[: pages_for(end)])
        finally:
            slots.give_back([slot])
            pages.give_back(table.tolist())

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._queued.clear()
            self.backend.close()

    def _may_look_ahead(self, current: Pass) -> bool:
        """Queueing a pass early hides the host's time, but must not make a token wait.

        Queueing a prefill takes long, and so may the first decode pass after one, which can meet a new shape.
        """
        return not current.drawing or not (current.prefill or self._scheduler.prefill_is_next())

    def _queue_next(self) -> bool:
        following = self._scheduler.next_pass()
        if following is not None:
            self._queued.append((following, self.backend.submit(following.batch)))
        return following is not None

    def _read_queued(self) -> None:
        """Read the backend's outstanding results, and keep them for `step`."""
        for index, (queued, wait) in enumerate(list(self._queued)):
            self._queued[index] = queued, wait().copy

    def _check_open(self) -> None:
        if self._closed:
            raise NinferError("the model has been closed; load it again")

    def _valid_ids(self, token_ids: Iterable[int]) -> list[int]:
        try:
            ids = list(map(operator.index, token_ids))
        except TypeError:
            raise NinferError("token ids must be a flat list of whole numbers") from None
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < self.vocab_size:
                raise NinferError(f"token id {token} is outside the model's vocabulary, 0 to {self.vocab_size - 1}")
        return ids
