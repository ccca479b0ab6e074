"""HTTP from the front to its replicas."""

import time
from collections.abc import AsyncIterator, Iterable
from contextlib import aclosing, asynccontextmanager

import httpx

from ninfer_cli.server.replicas.pool import Replica, replica_lost

CONNECT_SECONDS = 10
DOUBT_SECONDS = 5


class UnreachableError(Exception):
    """Nothing was sent, so another replica may have the request."""


class Link:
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
            replica.doubted_until = time.monotonic() + DOUBT_SECONDS
            unsent = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
            raise (UnreachableError() if unsent else replica_lost()) from None
