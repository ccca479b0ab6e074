"""An upstream is a model server that only its router can reach. This is the router's side of it."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import httpx

from ninfer_cli.server.http.errors import ApiError

CONNECT_SECONDS = 10
AVOID_SECONDS = 5

Result = TypeVar("Result")
log = logging.getLogger("ninfer")


@dataclass(eq=False, kw_only=True)
class Upstream:
    url: str = ""
    open: set[asyncio.Future[ApiError]] = field(default_factory=set)
    """A future for each request in flight. Setting its result ends that request with the error."""
    avoid_until: float = 0.0
    """A router that has a choice avoids it until then after a failed connection, since a death is not seen at once."""

    async def run(self, work: Coroutine[Any, Any, Result], *others: asyncio.Future[ApiError]) -> Result:
        """Await `work` as an open request. Raise the error if the upstream is aborted or one of `others` ends."""
        task, cut = asyncio.create_task(work), asyncio.get_running_loop().create_future()
        self.open.add(cut)
        try:
            await asyncio.wait([task, cut, *others], return_when=asyncio.FIRST_COMPLETED)
            if task.done():
                return task.result()
            raise next(end.result() for end in (cut, *others) if end.done())
        finally:
            self.open.discard(cut)
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    def abort(self, error: ApiError) -> None:
        for cut in self.open:
            if not cut.done():
                cut.set_result(error)


class UnreachableError(Exception):
    """An upstream took no connection. Nothing was sent, so the request may go elsewhere."""


class UpstreamClient:
    """Each request has a connection of its own: closing it cancels the request, and none can have gone stale."""

    def __init__(self, key: str, lost: Callable[[], ApiError]) -> None:
        """`lost` makes the error for a connection that breaks."""
        self._lost = lost
        self._headers = [(b"x-api-key", key.encode()), (b"connection", b"close")]
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._transport = httpx.AsyncHTTPTransport(verify=False, trust_env=False, limits=limits)

    @asynccontextmanager
    async def ask(
        self,
        upstream: Upstream,
        method: str,
        target: bytes,
        headers: Iterable[tuple[bytes, bytes]] = (),
        body: bytes = b"",
    ) -> AsyncIterator[httpx.Response]:
        extensions = {"target": target, "timeout": {"connect": CONNECT_SECONDS}}
        all_headers = [*headers, *self._headers]
        request = httpx.Request(method, upstream.url, headers=all_headers, content=body, extensions=extensions)
        try:
            async with aclosing(await self._transport.handle_async_request(request)) as response:
                yield response
        except httpx.TransportError as error:
            upstream.avoid_until = time.monotonic() + AVOID_SECONDS
            unsent = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
            raise (UnreachableError() if unsent else self._lost()) from None

    async def read(self, upstream: Upstream, path: str) -> str | None:
        """GET a path. Returns None if the upstream refuses, or fails meanwhile."""

        async def get() -> str | None:
            async with self.ask(upstream, "GET", path.encode()) as response:
                data = await response.aread()
            return data.decode() if response.is_success else None

        try:
            return await upstream.run(get())
        except (ApiError, UnreachableError):
            return None


def tell(level: int, text: str) -> None:
    """Log a line about an upstream."""
    with suppress(OSError):  # Nobody reads stderr any more.
        log.log(level, "%s", text)
