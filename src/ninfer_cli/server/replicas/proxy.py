"""Forwards a request to a replica, and its response back."""

import asyncio
import json
import re
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial

import httpx
from starlette.requests import Request
from starlette.types import Message, Receive, Scope, Send

from ninfer_cli.server.api.responses.reply import failure_events
from ninfer_cli.server.http.body_queue import TURNS, BodyQueue
from ninfer_cli.server.http.context import RequestContext
from ninfer_cli.server.http.errors import ApiError
from ninfer_cli.server.http.sse import error_frame, frame
from ninfer_cli.server.readiness import unavailable
from ninfer_cli.server.replicas.affinity import GENERATING, RESPONSES, PrefixAffinity, affinity_of, digest_of
from ninfer_cli.server.replicas.policy import RoutingPolicy
from ninfer_cli.server.replicas.pool import Replica, ReplicaPool, replica_lost
from ninfer_cli.server.response_stream import CLIENT_GONE, disconnected
from ninfer_cli.server.served_model import SMALL_BODY_BYTES, WORKERS

_FORWARDED = (b"anthropic-version", b"content-type")
"""The only request headers that routes read. The client's key goes no further than the router."""
_REPLACED = (b"connection", b"date", b"transfer-encoding", b"x-request-id", b"request-id", b"x-ninfer-version")
_RESPONSE_ID = re.compile(rb'"id":"(resp_\w+)"')
_RESPONSE_ID_WITHIN = 256
_GAP = b"\n\n"
_DATA = b"\ndata: "
CONNECT_SECONDS = 10
AVOID_SECONDS = 5


class UnreachableError(Exception):
    """A replica took no connection. Nothing was sent, so another may have the request."""


class ReplicaClient:
    """Each request has a connection of its own: closing it cancels the request, and none can have gone stale."""

    def __init__(self, key: str) -> None:
        self._headers = [(b"x-api-key", key.encode()), (b"connection", b"close")]
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._transport = httpx.AsyncHTTPTransport(verify=False, trust_env=False, limits=limits)

    @asynccontextmanager
    async def ask(
        self,
        replica: Replica,
        method: str,
        target: bytes,
        headers: Iterable[tuple[bytes, bytes]] = (),
        body: bytes = b"",
    ) -> AsyncIterator[httpx.Response]:
        extensions = {"target": target, "timeout": {"connect": CONNECT_SECONDS}}
        all_headers = [*headers, *self._headers]
        request = httpx.Request(method, replica.url, headers=all_headers, content=body, extensions=extensions)
        try:
            async with aclosing(await self._transport.handle_async_request(request)) as response:
                yield response
        except httpx.TransportError as error:
            replica.avoid_until = time.monotonic() + AVOID_SECONDS
            unsent = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
            raise (UnreachableError() if unsent else replica_lost()) from None


class Proxy:
    def __init__(self, pool: ReplicaPool, client: ReplicaClient, max_request_mib: int) -> None:
        self._pool = pool
        self._client = client
        self._body_queue = BodyQueue(max_request_mib)
        self._policy = RoutingPolicy()
        self._workers = ThreadPoolExecutor(WORKERS + TURNS, "affinity")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = await self._body_queue.receive(Request(scope, receive)) if scope["method"] == "POST" else b""
        compute = partial(affinity_of, scope["path"], body, tuple(self._policy.lengths))
        if len(body) <= SMALL_BODY_BYTES:
            affinity = compute()
        else:
            affinity = await asyncio.get_running_loop().run_in_executor(self._workers, compute)
        context = RequestContext.of(scope)
        context.preparation.close()
        answer, disconnect = _Response(context, send), asyncio.create_task(disconnected(receive))
        try:
            for replica in self._candidates(scope, affinity):
                with suppress(UnreachableError):
                    await replica.run(self._ask(replica, scope, body, answer), disconnect)
                    break
        except ApiError as error:
            if error.status == CLIENT_GONE:  # The replica has recorded it.
                return
            await answer.abort(error)
            raise
        finally:
            disconnect.cancel()
        await answer.finish()

    def _candidates(self, scope: Scope, affinity: PrefixAffinity) -> Iterator[Replica]:
        """The replicas to try, best first. It raises once all have been tried."""
        tried = set()
        while untried := [replica for replica in self._pool.require() if replica not in tried]:
            replica = self._policy.choose(affinity, untried)
            tried.add(replica)
            if scope["method"] == "POST" and scope["path"] in GENERATING:
                self._policy.note(affinity, replica)
            yield replica
        raise none_reachable()

    async def _ask(self, replica: Replica, scope: Scope, body: bytes, answer: "_Response") -> None:
        target = scope["raw_path"] + (b"?" + scope["query_string"] if scope["query_string"] else b"")
        headers = [(name, value or b"-") for name, value in scope["headers"] if name in _FORWARDED]
        if scope["path"] == RESPONSES:
            answer.on_response_id = lambda found: self._policy.note_response(digest_of(found), replica)
        async with self._client.ask(replica, scope["method"], target, headers, body) as response:
            await answer.begin(response.status_code, response.headers.raw)
            async for data in response.aiter_raw():
                await answer.add(data)


class _Response:
    """A response on its way to the client. All but SSE events is held, so that an error can still replace it."""

    def __init__(self, context: RequestContext, send: Send) -> None:
        self.on_response_id: Callable[[str], None] | None = None
        self._context = context
        self._send = send
        self._start: Message = {}
        self._events: EventBuffer | None = None
        self._held: list[bytes] = []

    async def begin(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        named = dict(headers)
        self._context.id = named.get(b"x-request-id", b"").decode() or self._context.id
        kept = [header for header in headers if header[0].lower() not in _REPLACED]
        self._start = {"type": "http.response.start", "status": status, "headers": kept}
        if named.get(b"content-type", b"").startswith(b"text/event-stream"):
            self._events = EventBuffer()
            await self._send(self._start)

    async def add(self, data: bytes) -> None:
        if self._events is None:
            self._held.append(data)
        elif events := self._events.whole(data):
            await self._write(events, more=True)

    async def finish(self) -> None:
        if self._events is None:
            await self._send(self._start)
        await self._write(b"".join(self._held), more=False)

    async def abort(self, error: ApiError) -> None:
        if self._events is not None:
            await self._write(self._events.ending(self._context, error), more=False)

    async def _write(self, data: bytes, *, more: bool) -> None:
        if self.on_response_id and (found := _RESPONSE_ID.search(data, endpos=_RESPONSE_ID_WITHIN)):
            self.on_response_id(found[1].decode())
            self.on_response_id = None
        await self._send({"type": "http.response.body", "body": data, "more_body": more})


def none_reachable() -> ApiError:
    return unavailable("replicas_unreachable", "no replica takes a connection; try again shortly")


class EventBuffer:
    """Passes on only whole SSE events, so that the router can end the stream at any moment."""

    def __init__(self) -> None:
        self._rest = b""
        self._first = self._last = b""
        """The forwarded chunks that hold the first and the last named event."""

    def whole(self, data: bytes) -> bytes:
        """The events that `data` completes."""
        events, gap, self._rest = (self._rest + data).rpartition(_GAP)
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
