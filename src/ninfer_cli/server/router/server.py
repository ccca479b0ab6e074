"""The router of models. It runs the ordinary application, and forwards each request that turns out to need a model."""

import asyncio
import logging
import secrets
import socket
from collections.abc import Callable
from dataclasses import astuple, dataclass
from functools import partial
from typing import NoReturn

from starlette.requests import Request as Http
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ninfer_cli.base.errors import NinferError
from ninfer_cli.server.api.responses.store import ResponseStore
from ninfer_cli.server.app import make_app
from ninfer_cli.server.base_server import GRACE_SECONDS, BaseServer
from ninfer_cli.server.http.errors import ApiError
from ninfer_cli.server.options import ServerOptions
from ninfer_cli.server.proxy.upstream import tell
from ninfer_cli.server.readiness import Readiness
from ninfer_cli.server.router import ollama, routes
from ninfer_cli.server.router.child import Child
from ninfer_cli.server.router.dispatch import Dispatcher, ModelsRequestLog
from ninfer_cli.server.router.offer import Offer
from ninfer_cli.server.router.pool import ModelPool
from ninfer_cli.server.webui import with_web_page

POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Routing:
    find_offers: Callable[[], list[Offer]]
    """Called on a worker thread whenever the list is wanted. It downloads nothing."""
    preload: Callable[[], None]
    """Runs in each child before it has a model."""
    limit: int = 1
    autoload: bool = True
    one_model: bool = False
    """It then behaves as a plain server does: it takes any name, and is ready only after its first load."""


class ModelRouter(BaseServer):
    def __init__(self, options: ServerOptions, routing: Routing) -> None:
        readiness, request_log, key = Readiness(), ModelsRequestLog(options.request_log), secrets.token_hex(32)
        store = ResponseStore()  # The children use this one, so that responses outlive them.
        self._routing = routing
        self._pool = ModelPool(routing.limit, options, partial(Child, routing.preload, store), request_log.record_for)
        self._dispatcher = Dispatcher(
            self._pool,
            routing.find_offers,
            options,
            key,
            request_log,
            autoload=routing.autoload,
            any_name=routing.one_model,
        )
        app = make_app(options, readiness, request_log, store, [routes.router, ollama.router])
        app.state.dispatcher, app.state.readiness = self._dispatcher, _NoModel()
        app.add_exception_handler(routes.NeedsModelError, _forward)
        super().__init__(with_web_page(app, options), options, readiness)

    async def on_tick(self, counter: int) -> bool:
        self._pool.advance()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Wait for the children, which may be saving their caches. A further signal kills them."""
        self._pool.close(self._shutdown_error())
        await super().shutdown(sockets)
        while self._pool.children and not self.force_exit:
            self._pool.advance()
            await asyncio.sleep(POLL_SECONDS)
        for child in self._pool.children:
            child.kill()
            await asyncio.wait([child.ended], timeout=GRACE_SECONDS)

    def _work(self) -> None:
        asyncio.run_coroutine_threadsafe(self._begin(), self._loop).result()

    async def _begin(self) -> None:
        pool, one_model = self._pool, self._routing.one_model
        pool.keep_spare()
        models = await self._dispatcher.models()
        if one_model:
            pool.watchers.append(lambda model: self.readiness.report(*astuple(model.progress)))
        else:
            self._open(f"{len(models)} {'model' if len(models) == 1 else 'models'} on demand")
        for model in models:
            try:
                if model.offer.load_on_startup:
                    async with pool.using(model, patient=True):
                        pass
            except ApiError as error:
                if one_model:
                    raise NinferError(error.message) from None
        if one_model:
            self._open(models[0].offer.id)

    def _open(self, what: str) -> None:
        self.readiness.serving = self._pool
        tell(logging.INFO, f"serving {what} at {self.url}")
        self.ready.set()


class _NoModel:
    """Stands for the `Readiness` from which routes get their model, as each does before it reads its request."""

    def require(self) -> NoReturn:
        raise routes.NeedsModelError


class _Forwarded(Response):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http = Http(scope, receive)
        await Dispatcher.of(http).forward(http, send)


async def _forward(http: Http, error: Exception) -> Response:
    return _Forwarded()
