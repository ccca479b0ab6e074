"""Continuous batching without a thread of its own: whoever waits for output steps the runtime for everyone."""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from ninfer_cli.base.errors import GpuError, NinferError
from ninfer_cli.engine.cache.pools import pages_for
from ninfer_cli.engine.request.frontend import Request
from ninfer_cli.engine.request.reply import FinishReason, Reply, ReplyDelta
from ninfer_cli.engine.runtime import Runtime, Sequence
from ninfer_cli.ops.protocol import Floats
from ninfer_cli.text.tokens.length_check import check_length


@dataclass(eq=False)
class Stream:
    """One request's output. The thread that steps appends to `unread`, and sets `finish_reason` last of all."""

    request: Request
    reply: Reply | None = None
    unread: deque[ReplyDelta] = field(default_factory=deque)
    finish_reason: FinishReason | None = None
    error: Exception | None = None
    cancelled: bool = False
    """Anyone may set it at any time. The stream then ends before the next step."""
    submitted: float = 0.0
    first_token: float = 0.0
    last_token: float = 0.0
    """The three are times by `time.perf_counter`, or 0 until then."""

    @property
    def ended(self) -> bool:
        return self.finish_reason is not None


class Batcher:
    """Any thread may call it. One at a time has the turn, which is the use of the runtime, and holds no lock for it."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._lock = threading.RLock()
        """It is entered directly: Ctrl-C could leave it held inside `Condition.__enter__`, which is Python code."""
        self._changed = threading.Condition(self._lock)
        self._turn: object | None = None
        """A token of the call that has the turn."""
        self._turn_thread = 0
        self._urgent: set[object] = set()
        """The tokens of the calls that go before any further step."""
        self._arrivals: deque[Stream] = deque()
        self._open: dict[Sequence, tuple[Stream, Reply]] = {}

    def submit(self, stream: Stream) -> None:
        """Have a stream join the batch at the next step, unless it already has."""
        if not stream.submitted:
            stream.submitted = time.perf_counter()
            self._arrivals.append(stream)

    def run_until(self, done: Callable[[], object]) -> None:
        """Step, or wait while another thread does. `done` must come true at the latest when all streams have ended."""
        while not done():
            self._in_turn(lambda: self._step_unless(done), unless=done)

    def end(self, stream: Stream, *, wait: bool) -> None:
        """Cancel a stream and free its slot. Without `wait`, that is left to the next step if one is under way."""
        stream.cancelled = True
        if stream.ended:
            return
        if not stream.submitted:
            stream.finish_reason = "cancelled"
        elif wait and not self._interrupts_own_turn():
            self.run_until(lambda: stream.ended)
        else:
            self._in_turn(self._sweep, unless=lambda: self._turn is not None or self._urgent)

    def logits(self, ids: list[int]) -> Floats:
        """`Runtime.logits`, once the open streams have made room for it."""
        runtime = self.runtime
        check_length(len(ids), runtime.max_context, spare=0)

        def has_room() -> bool:
            used = runtime.occupancy()
            free_pages = used.pages - used.pages_running
            return not self._open or (used.running < used.slots and free_pages >= pages_for(len(ids)))

        def compute() -> None:
            while not has_room():
                self._step_unless(has_room)
                with self._lock:
                    self._changed.notify_all()
            results.append(runtime.logits(ids))

        results: list[Floats] = []
        self._in_turn(compute)
        return results[0]

    def between_steps(self, work: Callable[[], None]) -> None:
        """Call `work` when no other thread is using the runtime."""
        if self._interrupts_own_turn():
            work()
        else:
            self._in_turn(work)

    def _interrupts_own_turn(self) -> bool:
        """Whether the caller is a signal handler or a finaliser, inside a step of its own thread."""
        return self._turn is not None and self._turn_thread == threading.get_ident()

    def _in_turn(self, work: Callable[[], None], unless: Callable[[], object] | None = None) -> None:
        """Wait for the turn and call `work`, unless the condition comes true first. With none, the call is urgent."""
        token = object()
        try:
            with self._lock:
                if unless is None:
                    self._urgent.add(token)
                while not (unless and unless()):
                    if self._interrupts_own_turn():
                        raise NinferError("the engine was called inside its own step; a signal handler may only cancel")
                    if self._turn is None and (unless is None or not self._urgent):
                        self._turn_thread, self._turn = threading.get_ident(), token
                        break
                    self._changed.wait()
            if self._turn is token:
                work()
                self._leave(token)
        except BaseException:  # Unlike `finally`, this also covers a Ctrl-C inside the first `_leave`.
            self._leave(token)
            raise

    def _leave(self, token: object) -> None:
        with self._lock:
            self._urgent.discard(token)
            self._turn = None if self._turn is token else self._turn
            self._changed.notify_all()

    def _step_unless(self, done: Callable[[], object]) -> None:
        """Tokens may be lost if this is cut short, so every open stream then fails rather than go on without them."""
        try:
            self._sweep()
            if not done():
                self._step()
        except BaseException as error:
            lost = NinferError(f"the step that this generation was in ended with {type(error).__name__}; run it again")
            for stream, _ in list(self._open.values()):
                self._fail(stream, error if isinstance(error, NinferError) else lost)
            raise

    def _sweep(self) -> None:
        """Let new streams in, and cancelled ones out."""
        while self._arrivals:
            stream = self._arrivals[0]
            if stream.cancelled and stream.reply is None:
                stream.finish_reason = "cancelled"
            elif stream.reply is None:
                self._begin(stream)
            self._arrivals.popleft()
        for stream, reply in [each for each in self._open.values() if each[0].cancelled]:
            held_back = reply.cancel()
            if held_back.text or held_back.reasoning:
                stream.unread.append(held_back)
            self._finish(stream, reply)

    def _begin(self, stream: Stream) -> None:
        try:
            reply = Reply(self.runtime, stream.request)
        except Exception as error:
            self._fail(stream, error)
        else:
            reply.sequence.repeatable |= not reply.sequence.sampling.temperature
            self._open[reply.sequence], stream.reply = (stream, reply), reply

    def _step(self) -> None:
        sampled = self.runtime.step()
        now = time.perf_counter()
        if not sampled and (used := self.runtime.occupancy()).waiting and not used.running:
            raise NinferError("an interruption has cost the model a slot or some of its cache; load it again")
        for sequence, token_id in sampled:
            if sequence not in self._open:  # Its reply ended at an earlier token of this step, or Ctrl-C lost it.
                self.runtime.release(sequence)
                continue
            stream, reply = self._open[sequence]
            stream.first_token, stream.last_token = stream.first_token or now, now
            try:
                stream.unread += reply.take(token_id)
            except GpuError:
                raise
            except Exception as error:
                self._fail(stream, error)
            else:
                if reply.finish_reason is not None:
                    self._finish(stream, reply)

    def _finish(self, stream: Stream, reply: Reply) -> None:
        stream.finish_reason = reply.finish_reason
        del self._open[reply.sequence]

    def _fail(self, stream: Stream, error: Exception) -> None:
        stream.error, stream.finish_reason = error, "cancelled"
        if stream.reply is not None:
            del self._open[stream.reply.sequence]
            self.runtime.release(stream.reply.sequence)
