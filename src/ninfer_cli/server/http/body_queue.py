"""Admission control for large request bodies, whose preparation takes time and many times their size in memory."""

import asyncio
from collections import Counter
from contextlib import ExitStack
from contextvars import ContextVar
from typing import NamedTuple

from starlette.requests import ClientDisconnect, Request
from starlette.types import Message

from ninfer_cli.engine.service.worker import OverloadedError
from ninfer_cli.server.http.bodies import receive_body
from ninfer_cli.server.http.context import RequestContext


class SizeClass(NamedTuple):
    over: int
    """The class holds bodies of more than this many bytes, up to the next class."""
    turns: int
    """How many requests of the class are prepared at once."""


SIZE_CLASSES = SizeClass(64 << 10, 3), SizeClass(512 << 10, 1), SizeClass(2 << 20, 1)
"""A request waits only for others of its class. Bodies below the first class never wait."""
TURNS = sum(each.turns for each in SIZE_CLASSES)
BUDGET_BODIES = 4
"""The bodies of one class that are arriving or waiting may take this many times the largest body."""
MIN_BUDGET_BYTES = 256 << 20

_turn: ContextVar[ExitStack] = ContextVar("turn")
"""The turn of the request that this task serves. Closing the stack ends the turn."""


class BodyQueue:
    """Receives bodies, and lets only a few large ones be prepared at once. Only the event loop may use it."""

    def __init__(self, max_request_mib: int) -> None:
        self.held: Counter[SizeClass | None] = Counter()
        """The bytes that are counted against each class's budget."""
        self._limit = max_request_mib << 20
        self._budget = max(MIN_BUDGET_BYTES, BUDGET_BODIES * self._limit)
        self._turns = {each: asyncio.Semaphore(each.turns) for each in SIZE_CLASSES}

    async def receive(self, http: Request) -> bytes:
        """Return the body once it is this request's turn. Closing `RequestContext.preparation` ends the turn.

        Bytes count as they arrive, so a client reserves nothing by announcing a large body.
        """
        size, preparation = 0, RequestContext.of(http.scope).preparation

        def resize(new: int) -> None:
            nonlocal size
            self.held[_class_of(size)] -= size
            self.held[_class_of(new)] += new
            size = new

        async def counted() -> Message:
            message = await http.receive()
            resize(size + len(message.get("body", b"")))
            if (kind := _class_of(size)) and self.held[kind] > self._budget:
                raise OverloadedError("too many large requests are waiting; try again shortly")
            return message

        preparation.callback(resize, 0)
        data = await receive_body(Request(http.scope, counted), self._limit)
        if kind := _class_of(size):
            await self._turns[kind].acquire()
            turn = preparation.enter_context(ExitStack())
            turn.callback(self._turns[kind].release)
            _turn.set(turn)
            if await http.is_disconnected():
                raise ClientDisconnect
        return data


def end_turn() -> None:
    """Let the next request of this one's class be prepared. The body stays counted against the budget."""
    _turn.get(ExitStack()).close()


def _class_of(size: int) -> SizeClass | None:
    return next((each for each in reversed(SIZE_CLASSES) if size > each.over), None)
