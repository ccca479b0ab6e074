"""The one port of several replicas. It checks access, serves the web page and routes; it has no model."""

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
from ninfer_cli.server.base_server import EngineError, Host
from ninfer_cli.server.http.middleware import Guard, with_page
from ninfer_cli.server.options import ServerOptions
from ninfer_cli.server.readiness import Readiness
from ninfer_cli.server.replicas import overview
from ninfer_cli.server.replicas.heartbeat import Letter, Ready
from ninfer_cli.server.replicas.pool import Fleet
from ninfer_cli.server.replicas.proxy import Link, Relay
from ninfer_cli.server.replicas.request_log import FrontLedger

TAKE_DOWN_SECONDS = 60

Deploy = Callable[[ServerOptions, Callable[[], bool], Callable[[], None]], Generator[list[Letter], None, None]]
"""Runs replicas with these options and yields their news, until the first function says to take them down.

It calls the second if their cluster has died, and may then never return.
"""

log = logging.getLogger("ninfer")


class Front(Host):
    def __init__(self, options: ServerOptions, count: int, deploy: Deploy, show: Progress = silent) -> None:
        readiness, ledger, key = Readiness(), FrontLedger(options.request_log), secrets.token_hex(32)
        guarded = Guard(self._answer, options, readiness, ledger)
        super().__init__(with_page(guarded, options), options, readiness)
        self._deploy = deploy
        self._abandoned = False
        self._replica_options = replace(options, api_key=key, cors=False, webui=False)
        self._fleet = Fleet(count, readiness, ledger, show)
        self._link = Link(key)
        self._relay = Relay(self._fleet, self._link, options.max_request_mib)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """The loop goes on while the replicas are taken down, for their last lines and for a further signal."""
        await super().shutdown(sockets)
        deadline = time.monotonic() + TAKE_DOWN_SECONDS
        while self.engine.is_alive() and not (self.force_exit or self._abandoned) and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        await asyncio.sleep(0)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] == "GET" and scope["path"] in overview.PATHS:
            response = await overview.overview(scope["path"], self._fleet, self._link)
            await response(scope, receive, send)
        else:
            await self._relay(scope, receive, send)

    def _work(self) -> None:
        with closing(
            self._deploy(self._replica_options, lambda: self.readiness.closed is not None, self._abandon)
        ) as post:
            for letters in post:
                self._loop.call_soon_threadsafe(self._read, letters)

    def _abandon(self) -> None:
        self._abandoned = True
        self._fail(EngineError("the Ray cluster has died; start the server again"))

    def _read(self, letters: list[Letter]) -> None:
        for sender, news in letters:
            try:
                self._fleet.hear(sender, news)
            except NinferError as error:
                self._fail(error)
                self.readiness.close(self._farewell())
            if isinstance(news, Ready) and not self.ready.is_set() and not self.should_exit:
                with suppress(OSError):
                    log.info("serving %s at %s", news.model, self.url)
                self.ready.set()
