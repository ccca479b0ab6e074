"""Carries the output of one HTTP request's jobs to its route, on the event loop."""

import asyncio
from collections import defaultdict, deque
from collections.abc import AsyncIterable, Awaitable, Callable
from dataclasses import dataclass
from typing import Self

from starlette.types import Receive

from ninfer_cli.engine.request.reply import ReplyDelta, TokenLogprob
from ninfer_cli.engine.service.job import Event, Job, Outcome, PromptProgress
from ninfer_cli.ops.readout import ReadoutResult
from ninfer_cli.server.http.errors import ApiError

__all__ = ["Answer", "Event", "Outcome", "PromptProgress", "ReplyDelta", "ResponseStream", "ToolCall"]

CLIENT_GONE = 499
"""The status that logs give a request whose client hung up."""


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str
    """JSON, which is cut short unless the call is `done`."""
    done: bool


@dataclass(frozen=True)
class Answer:
    """The complete output of one choice."""

    reasoning: str
    text: str
    calls: list[ToolCall]
    token_ids: list[int]
    logprobs: list[TokenLogprob]
    outcome: Outcome
    readout: ReadoutResult | None = None


class ResponseStream:
    """Iterate for `(choice, event)`, or `collect`.

    Each choice gives its `PromptProgress` events, then its `ReplyDelta` events, then one `Outcome`.
    Reading raises `ApiError` once any choice has failed or the client has gone, and the others are cancelled.
    """

    def __init__(self, jobs: list[Job], receive: Receive, on_end: Callable[["ResponseStream"], None]) -> None:
        self.jobs = jobs
        self.error: ApiError | None = None
        self.before_waiting: Callable[[], Awaitable[None]] | None = None
        """Awaited whenever the reader has caught up, so that a stream writes once for all that it has read."""
        self._on_end = on_end
        self._unfinished = len(jobs)
        self._events: deque[tuple[int, Event]] = deque()
        self._changed = asyncio.Event()
        self._watcher = asyncio.create_task(self._watch(receive))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[int, Event]:
        while not self._events:
            if self.error is not None:
                raise self.error
            if not self._unfinished:
                raise StopAsyncIteration
            self._changed.clear()
            if self.before_waiting is not None:
                await self.before_waiting()
            await self._changed.wait()
        return self._events.popleft()

    async def collect(self) -> list[Answer]:
        return await collect(self)

    def timings(self, choice: int = 0) -> dict[str, float]:
        """`Outcome.timings` so far, which may be an engine step ahead of the reader."""
        return self.jobs[choice].outcome().timings

    def put(self, choice: int, event: Event) -> None:
        self._events.append((choice, event))
        self._changed.set()
        if isinstance(event, Outcome):
            self._unfinished -= 1
            if not self._unfinished:
                self._on_end(self)

    def fail(self, error: ApiError) -> None:
        if self._unfinished and self.error is None:
            self.error = error
            self._changed.set()
            self._on_end(self)

    async def _watch(self, receive: Receive) -> None:
        """ASGI also reports a disconnect once the response is complete, so no job outlives its request."""
        self.fail(await disconnected(receive))


async def collect(events: AsyncIterable[tuple[int, Event]]) -> list[Answer]:
    pieces: defaultdict[int, list[ReplyDelta]] = defaultdict(list)
    answers = {}
    async for choice, event in events:
        if isinstance(event, ReplyDelta):
            pieces[choice].append(event)
        elif isinstance(event, Outcome):
            answers[choice] = _joined(pieces[choice], event)
    return [answers[choice] for choice in sorted(answers)]


async def disconnected(receive: Receive) -> ApiError:
    """Wait for the client to hang up, and return the error for that."""
    while (await receive())["type"] != "http.disconnect":
        pass
    return client_gone()


def client_gone() -> ApiError:
    return ApiError(CLIENT_GONE, "client_disconnected", "the client closed the connection")


def _joined(pieces: list[ReplyDelta], outcome: Outcome) -> Answer:
    deltas = [delta for piece in pieces for delta in piece.calls]
    fragments: dict[int, list[str]] = {}
    for delta in deltas:
        fragments.setdefault(delta.index, []).append(delta.arguments)
    done = {delta.index for delta in deltas if delta.done}
    return Answer(
        reasoning="".join(piece.reasoning for piece in pieces),
        text="".join(piece.text for piece in pieces),
        calls=[
            ToolCall(first.name, "".join(fragments[first.index]), first.index in done) for first in deltas if first.name
        ],
        token_ids=[token_id for piece in pieces for token_id in piece.token_ids],
        logprobs=[logprob for piece in pieces for logprob in piece.logprobs],
        outcome=outcome,
        readout=pieces[0].readout if pieces else None,
    )
