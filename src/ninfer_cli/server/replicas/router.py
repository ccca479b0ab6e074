"""The router in front of several replicas. It checks access, serves the web page and forwards requests."""

import asyncio
import logging
import secrets
import socket
import time
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from dataclasses import replace

from starlette.types import Receive, Scope, Send

from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.progress import Progress, silent
from ninfer_cli.server.base_server import BaseServer, EngineError
from ninfer_cli.server.http.middleware import RequestMiddleware
from ninfer_cli.server.options import ServerOptions
from ninfer_cli.server.proxy.heartbeat import Ready
from ninfer_cli.server.proxy.upstream import UpstreamClient
from ninfer_cli.server.readiness import Readiness
from ninfer_cli.server.replicas import overview
from ninfer_cli.server.replicas.heartbeat import Envelope
from ninfer_cli.server.replicas.pool import ReplicaPool, RouterRequestLog, replica_lost
from ninfer_cli.server.replicas.proxy import Proxy
from ninfer_cli.server.webui import with_web_page

TAKE_DOWN_SECONDS = 60

Deploy = Callable[[ServerOptions, Callable[[], bool], Callable[[], None]], Generator[list[Envelope], None, None]]
"""Runs replicas with these options and yields their heartbeats, until the first function returns true.

It calls the second if their cluster has died, and may then never return.
"""

log = logging.getLogger("ninfer")


class Router(BaseServer):
    def __init__(self, options: ServerOptions, count: int, deploy: Deploy, show: Progress = silent) -> None:
        readiness, request_log, key = Readiness(), RouterRequestLog(options.request_log), secrets.token_hex(32)
        guarded = RequestMiddleware(self._answer, options, readiness, request_log)
        super().__init__(with_web_page(guarded, options), options, readiness)
        self._deploy = deploy
        self._abandoned = False
        self._replica_options = replace(options, api_key=key, cors=False, webui=False)
        self._pool = ReplicaPool(count, readiness, request_log, show)
        self._client = UpstreamClient(key, replica_lost)
        self._proxy = Proxy(self._pool, self._client, options.max_request_mib)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Keep the loop running while the replicas stop, for their last log lines and for a further signal."""
        await super().shutdown(sockets)
        deadline = time.monotonic() + TAKE_DOWN_SECONDS
        while self.engine.is_alive() and not (self.force_exit or self._abandoned) and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        await asyncio.sleep(0)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] == "GET" and scope["path"] in overview.PATHS:
            response = await overview.overview(scope["path"], self._pool, self._client)
            await response(scope, receive, send)
        else:
            await self._proxy(scope, receive, send)

    def _work(self) -> None:
        batches = self._deploy(self._replica_options, lambda: self.readiness.closed is not None, self._abandon)
        with closing(batches):
            for envelopes in batches:
                self._loop.call_soon_threadsafe(self._read, envelopes)

    def _abandon(self) -> None:
        self._abandoned = True
        self._fail(EngineError("the Ray cluster has died; start the server again"))

    def _read(self, envelopes: list[Envelope]) -> None:
        for sender, heartbeat in envelopes:
            try:
                self._pool.on_heartbeat(sender, heartbeat)
            except NinferError as error:
                self._fail(error)
                self.readiness.close(self._shutdown_error())
            if isinstance(heartbeat, Ready) and not self.ready.is_set() and not self.should_exit:
                with suppress(OSError):
                    log.info("serving %s at %s", heartbeat.card.id, self.url)
                self.ready.set()
