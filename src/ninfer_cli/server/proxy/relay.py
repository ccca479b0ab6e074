"""Forwards a client's request to an upstream, and relays the response."""

import json
import re
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from starlette.types import Message, Scope, Send

from ninfer_cli.server.api.responses.reply import failure_events
from ninfer_cli.server.http.context import RequestContext
from ninfer_cli.server.http.errors import ApiError
from ninfer_cli.server.http.sse import NDJSON, SSE, error_frame, frame
from ninfer_cli.server.proxy.upstream import Upstream, UpstreamClient
from ninfer_cli.server.response_stream import CLIENT_GONE

RESPONSES = "/v1/responses"
_FORWARDED = (b"anthropic-version", b"content-type")
"""The only request headers that routes read. The client's key goes no further than the router."""
_REPLACED = (b"connection", b"date", b"transfer-encoding", b"x-request-id", b"request-id", b"x-ninfer-version")
_RESPONSE_ID = re.compile(rb'"id":"(resp_\w+)"')
_RESPONSE_ID_WITHIN = 256
_GAP = b"\n\n"
_STREAM_GAPS = {SSE: _GAP, NDJSON: b"\n"}
"""What ends an event, by a stream's content type."""
_DATA = b"\ndata: "


class Relay:
    """A response on its way to the client. All but a stream's events is held, so that an error can still replace it."""

    def __init__(self, scope: Scope, body: bytes, send: Send) -> None:
        self.on_response_id: Callable[[str], None] | None = None
        self._scope = scope
        self._body = body
        self._context = RequestContext.of(scope)
        self._send = send
        self._start: Message = {}
        self._events: EventBuffer | None = None
        self._held: list[bytes] = []

    @asynccontextmanager
    async def answering(self) -> AsyncIterator[None]:
        """Complete the response after the block, which calls `ask`. Its error ends a stream that has begun."""
        try:
            yield
        except ApiError as error:
            if error.status == CLIENT_GONE:  # The upstream has recorded it.
                return
            if self._events is not None:
                await self._write(self._events.ending(self._context, error), more=False)
            raise
        if self._events is None:
            await self._send(self._start)
        await self._write(b"".join(self._held), more=False)

    async def ask(self, client: UpstreamClient, upstream: Upstream) -> None:
        scope = self._scope
        target = scope["raw_path"] + (b"?" + scope["query_string"] if scope["query_string"] else b"")
        headers = [(name, value or b"-") for name, value in scope["headers"] if name in _FORWARDED]
        async with client.ask(upstream, scope["method"], target, headers, self._body) as response:
            await self._begin(response.status_code, response.headers.raw)
            async for data in response.aiter_raw():
                await self._add(data)

    async def _begin(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        named = dict(headers)
        self._context.id = named.get(b"x-request-id", b"").decode() or self._context.id
        kept = [header for header in headers if header[0].lower() not in _REPLACED]
        self._start = {"type": "http.response.start", "status": status, "headers": kept}
        if gap := _STREAM_GAPS.get(named.get(b"content-type", b"").decode()):
            self._events = EventBuffer(gap)
            await self._send(self._start)

    async def _add(self, data: bytes) -> None:
        if self._events is None:
            self._held.append(data)
        elif events := self._events.whole(data):
            await self._write(events, more=True)

    async def _write(self, data: bytes, *, more: bool) -> None:
        if self.on_response_id and (found := _RESPONSE_ID.search(data, endpos=_RESPONSE_ID_WITHIN)):
            self.on_response_id(found[1].decode())
            self.on_response_id = None
        await self._send({"type": "http.response.body", "body": data, "more_body": more})


class EventBuffer:
    """Passes on only whole events, so that the router can end the stream at any moment."""

    def __init__(self, gap: bytes = _GAP) -> None:
        self._gap = gap
        self._rest = b""
        self._first = self._last = b""
        """The forwarded chunks that hold the first and the last named event."""

    def whole(self, data: bytes) -> bytes:
        """The events that `data` completes."""
        events, gap, self._rest = (self._rest + data).rpartition(self._gap)
        if _DATA in events:
            self._first, self._last = self._first or events, events
        return events + gap

    def ending(self, context: RequestContext, error: ApiError) -> bytes:
        """The frames with which the stream's protocol ends on `error`."""
        if context.path != RESPONSES:
            return error_frame(context, error).encode()
        response, number = None, 0
        if self._first:
            response = json.loads(self._first.partition(_DATA)[2].partition(_GAP)[0])["response"]
            number = json.loads(self._last.rpartition(_DATA)[2].partition(_GAP)[0])["sequence_number"] + 1
        return "".join(frame(event, event["type"]) for event in failure_events(error, response, number)).encode()
