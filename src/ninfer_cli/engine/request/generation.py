"""`Generation`, the Python API's iterator over a reply."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from ninfer_cli.base.errors import NinferError
from ninfer_cli.engine.request.frontend import Request
from ninfer_cli.engine.request.reply import FinishReason, Reply, ReplyDelta
from ninfer_cli.engine.runtime import Runtime
from ninfer_cli.engine.spec.config import Acceptance


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """New tokens, and the text that they made certain. Within a chunk the reasoning came before the answer."""

    text: str
    reasoning: str
    token_ids: tuple[int, ...]


def _chunk(piece: ReplyDelta) -> Chunk:
    return Chunk(text=piece.text, reasoning=piece.reasoning, token_ids=piece.token_ids)


def claim(lock: threading.Lock) -> None:
    """Take the lock that gives one caller at a time the use of a runtime."""
    if not lock.acquire(blocking=False):
        raise NinferError("the engine is busy with another generation; read that one to its end or close it")


class Generation:
    """Iterate for the answer in pieces, or over `chunks()` for the reasoning and token ids too.

    Work starts at the first read, and ends with the output, on `close`, or when the last reference goes.
    """

    def __init__(self, runtime: Runtime, request: Request, lock: threading.Lock) -> None:
        # Nothing here may refer back to self: a cycle would keep an abandoned generation's slot until a collection.
        self._runtime = runtime
        self._request = request
        self._lock = lock
        self._reply: Reply | None = None
        self._locked = False
        self._cancelled = False
        self._ended = False
        self._unread: deque[Chunk] = deque()
        self._read: list[Chunk] = []
        self._started = self._first_token = self._last_token = 0.0
        request.check_fits(runtime.max_context)

    @property
    def text(self) -> str:
        """The answer read so far."""
        return "".join(chunk.text for chunk in self._read)

    @property
    def reasoning(self) -> str:
        """The reasoning read so far."""
        return "".join(chunk.reasoning for chunk in self._read)

    @property
    def token_ids(self) -> list[int]:
        """The tokens read so far: reasoning, answer and the stop token."""
        return [token_id for chunk in self._read for token_id in chunk.token_ids]

    @property
    def prompt_token_ids(self) -> list[int]:
        """The prompt, as the chat template rendered it."""
        return list(self._request.prompt.token_ids)

    @property
    def seed(self) -> int:
        """The seed in use, which repeats this generation."""
        return self._request.sampling.seed

    @property
    def finish_reason(self) -> FinishReason | None:
        """Why the output ended, or None while it goes on."""
        if self._reply is None:
            return "cancelled" if self._ended else None
        return self._reply.finish_reason

    @property
    def stop_string(self) -> str | None:
        """The stop string that ended the output, if one did."""
        return None if self._reply is None else self._reply.stop_string

    @property
    def prefill_seconds(self) -> float:
        """The time from the first read to the first token; 0 until there is one."""
        return self._first_token and self._first_token - self._started

    @property
    def decode_seconds(self) -> float:
        """The wall-clock time from the first token to the latest."""
        return self._last_token - self._first_token

    @property
    def _acceptance(self) -> Acceptance:
        return Acceptance() if self._reply is None else self._reply.sequence.acceptance

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        for chunk in self.chunks():
            if chunk.text:
                return chunk.text
        raise StopIteration

    def chunks(self) -> Iterator[Chunk]:
        """The rest of the output, with reasoning and token ids."""
        while self._unread or not self._ended:
            if self._unread:
                self._read.append(self._unread.popleft())
                yield self._read[-1]
            else:
                self._advance()

    def read(self) -> str:
        """Run to the end and return the whole answer."""
        deque(self.chunks(), maxlen=0)
        return self.text

    def cancel(self) -> None:
        """End the output at the next step. Unlike `close`, it is safe in another thread or a signal handler."""
        self._cancelled = True

    def close(self) -> None:
        """Stop generating and free the engine for other work."""
        if self._ended:
            return
        self._ended = True
        try:
            if self._reply is not None and self._reply.finish_reason is None:
                held_back = self._reply.cancel()
                if held_back.text or held_back.reasoning:
                    self._unread.append(_chunk(held_back))
        finally:
            if self._locked:
                self._lock.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()

    def _advance(self) -> None:
        if self._cancelled:
            self.close()
            return
        if not self._locked:
            claim(self._lock)
            self._locked = True
            self._started = time.perf_counter()
        try:
            self._reply = reply = self._reply or Reply(self._runtime, self._request)
            for _, token_id in self._runtime.step():
                if reply.finish_reason is None:
                    self._last_token = time.perf_counter()
                    self._first_token = self._first_token or self._last_token
                    self._unread += map(_chunk, reply.take(token_id))
        except BaseException:
            self.close()
            raise
        if reply.finish_reason is not None:
            self.close()
