"""Deadlines for clients that keep the server waiting, and the limit on open connections."""

import asyncio
import json
import logging
import sys
from contextlib import suppress
from enum import Enum, auto
from time import monotonic
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from ninfer_cli.server.http.context import RequestContext
from ninfer_cli.server.http.errors import ApiError

REQUEST_SECONDS = 30
"""The deadline for a request's headers, and how far its body may fall behind the minimum rate."""
IDLE_SECONDS = 120
"""The keep-alive timeout, and how far the reader of a response may fall behind the minimum rate.

It is longer than clients keep a connection, so that none sends on one that we are closing.
"""
MIN_BYTES_PER_SECOND = 1024
LEAD_SECONDS = 2
"""How far ahead of the minimum rate a transfer can get. The lead ranks it above new connections on a full server."""
MAX_CONNECTIONS = 8192
WARNING_SECONDS = 600
REQUEST_TIMEOUT = 408

log = logging.getLogger("ninfer")


class _Awaited(Enum):
    """What the server needs from a client to go on."""

    HEADERS = auto()
    BODY = auto()
    REST_OF_REFUSED_BODY = auto()
    READING = auto()
    NEXT_REQUEST = auto()


class Connection(H11Protocol):
    """uvicorn's HTTP/1.1 connection, which also knows how long it has waited for its client."""

    def __init__(self, connections: "Connections", **arguments: Any) -> None:
        super().__init__(**arguments)
        self.awaited: _Awaited | None = _Awaited.HEADERS
        self.since = monotonic()
        """When the wait began. Each byte of a body or a response moves it on."""
        self._all = connections
        self._unsent = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._all.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._all.open.discard(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self.awaited is _Awaited.BODY:
            self._credit(len(data))
        super().data_received(data)
        self.update()

    def on_response_complete(self) -> None:
        self.awaited = None
        super().on_response_complete()
        self.update()

    def resume_writing(self) -> None:
        self.since = monotonic()
        super().resume_writing()

    def update(self) -> None:
        """Restart the clock if the server now waits for something else, and credit what the client has read."""
        unsent = self.transport.get_write_buffer_size()
        self._credit(max(0, self._unsent - unsent))
        self._unsent = unsent
        awaited = _Awaited.READING if unsent else self._awaited_input()
        if awaited is not self.awaited:
            self.awaited, self.since = awaited, monotonic()

    @property
    def overdue(self) -> bool:
        seconds = IDLE_SECONDS if self.awaited in (_Awaited.READING, _Awaited.NEXT_REQUEST) else REQUEST_SECONDS
        return self.awaited is not None and monotonic() - self.since > seconds

    def drop(self) -> None:
        """Close at once. A request whose body is incomplete is answered with 408 first."""
        if self.awaited is _Awaited.BODY and not self.cycle.response_started:
            with suppress(KeyError):  # The request has not reached the middleware.
                self.transport.write(_timed_out(RequestContext.of(dict(self.scope))))
        self._all.open.discard(self)
        self.transport.abort()

    def _awaited_input(self) -> _Awaited | None:
        if self.conn.their_state is h11.IDLE:
            return _Awaited.HEADERS if self.cycle is None or self.conn.trailing_data[0] else _Awaited.NEXT_REQUEST
        if self.conn.their_state is not h11.SEND_BODY:
            return None
        return _Awaited.REST_OF_REFUSED_BODY if self.cycle.response_complete else _Awaited.BODY

    def _credit(self, size: int) -> None:
        self.since = min(self.since + size / MIN_BYTES_PER_SECOND, monotonic() + LEAD_SECONDS)


class Connections:
    """All of a server's open connections. Only the event loop may use it."""

    def __init__(self) -> None:
        self.open: set[Connection] = set()
        self.limit = _connection_limit()
        self._warned_at: dict[str, float] = {}

    def add(self, connection: Connection) -> None:
        self.open.add(connection)
        if len(self.open) > self.limit:
            self._evict()

    def close_overdue(self) -> None:
        for connection in list(self.open):
            connection.update()
            if connection.overdue:
                if connection.awaited is not _Awaited.NEXT_REQUEST:
                    self._warn("closing connections whose clients are too slow to send a request or read a response")
                connection.drop()

    def on_loop_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """The event loop's exception handler. asyncio names a socket only when it lacks the resources to accept."""
        if "socket" in context:
            self._evict()
        else:
            loop.default_exception_handler(context)

    def _evict(self) -> None:
        """Drop the connections that have waited longest. The new one goes if all others are being served."""
        self._warn("too many connections: closing those that have been silent longest; 'ulimit -n' sets the limit")
        waiting = sorted((each for each in self.open if each.awaited is not None), key=lambda each: each.since)
        for connection in waiting[: 1 + len(waiting) // 16]:
            connection.drop()

    def _warn(self, message: str) -> None:
        if message not in self._warned_at or monotonic() - self._warned_at[message] > WARNING_SECONDS:
            self._warned_at[message] = monotonic()
            with suppress(OSError):  # Nobody reads stderr any more.
                log.warning(message)


def raise_file_limit() -> None:
    """Raise the process's soft limit on open files, often 1,024, as far as connections can use it."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4 * MAX_CONNECTIONS)), hard))


def _connection_limit() -> int:
    """A connection may need a second file, for a replica or the web page. A quarter is left for all else."""
    if sys.platform == "win32":
        return MAX_CONNECTIONS
    import resource

    return min(MAX_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] * 3 // 8)


def _timed_out(context: RequestContext) -> bytes:
    """Record the timeout in `context`, and return the whole response."""
    message = "the request body arrived too slowly; send it again"
    context.error = error = ApiError(REQUEST_TIMEOUT, "request_timeout", message)
    body = json.dumps(context.error_body(error))
    head = f"content-type: application/json\r\ncontent-length: {len(body)}\r\nx-request-id: {context.id}"
    return f"HTTP/1.1 {REQUEST_TIMEOUT} Request Timeout\r\nconnection: close\r\n{head}\r\n\r\n{body}".encode()
