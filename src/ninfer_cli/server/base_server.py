"""The base of the model server and the routers: the port, the engine's thread, signals and shutdown."""

import asyncio
import errno
import logging
import signal
import socket
import threading
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import cast

import uvicorn
from starlette.types import ASGIApp

from ninfer_cli.base.errors import NinferError
from ninfer_cli.server.http.connections import IDLE_SECONDS, Connection, Connections
from ninfer_cli.server.http.errors import ApiError
from ninfer_cli.server.options import ServerOptions
from ninfer_cli.server.readiness import Readiness

GRACE_SECONDS = 3
"""How long a shutdown waits for clients to read their last bytes, and again for the engine."""
CONFIRM_SECONDS = 5
BACKLOG = 2048
ACCEPTS_AT_ONCE = 16
"""asyncio accepts this many before any of them counts against the limit on connections."""
SWEEP_TICKS = 10
"""Deadlines are checked once in this many of uvicorn's ticks, which take 0.1 s."""

log = logging.getLogger("ninfer")


class EngineError(NinferError):
    """The engine failed after the server had become ready."""


class BaseServer(uvicorn.Server, ABC):
    _address_level = logging.INFO

    def __init__(self, app: ASGIApp, options: ServerOptions, readiness: Readiness) -> None:
        self.connections = Connections()
        config = uvicorn.Config(
            app,
            loop="asyncio",
            http=cast(type[asyncio.Protocol], partial(Connection, self.connections)),
            backlog=ACCEPTS_AT_ONCE,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="critical",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=IDLE_SECONDS,
            timeout_graceful_shutdown=GRACE_SECONDS,
        )
        super().__init__(config)
        self.readiness = readiness
        self.ready = threading.Event()
        self.engine = threading.Thread(target=self._run_engine, name="engine", daemon=True)
        self._options = options
        self._closing_seconds = 0.0
        """Extra time that the engine gets to save its cache in a requested shutdown."""
        self._listener = _listen(options.host, options.port)
        host, port = self._listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self._failure: BaseException | None = None
        self._interrupted_at = -float("inf")

    def run_until_stopped(self) -> None:
        """Raises what made loading fail, or `EngineError`. A hung `engine` may still be alive afterwards."""
        with self._listener:
            self.run([self._listener])
        if self.engine.is_alive():
            self.engine.join(GRACE_SECONDS + (0 if self._failure or self.force_exit else self._closing_seconds))
        if self._failure is not None:
            raise self._failure
        if self.force_exit:
            raise KeyboardInterrupt

    def stop(self) -> None:
        """Begin the shutdown. Any thread may call this."""
        self.should_exit = True

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A Ctrl-C that would end open requests must be given twice. A signal during shutdown forces the exit."""
        now, serving = time.monotonic(), self.readiness.serving
        if self.should_exit:
            self.force_exit = True
        elif sig == signal.SIGINT and serving and serving.busy and now - self._interrupted_at > CONFIRM_SECONDS:
            self._interrupted_at = now
            advice = f"requests are running; press Ctrl-C again within {CONFIRM_SECONDS} s to stop"
            self._loop.call_soon_threadsafe(log.warning, advice)
        else:
            self.stop()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._loop = asyncio.get_running_loop()
        self._loop.set_exception_handler(self.connections.on_loop_error)
        await super().startup(sockets)
        self._listener.listen(BACKLOG)  # asyncio has cut the kernel's queue to ACCEPTS_AT_ONCE.
        log.log(self._address_level, "listening on %s", self.url)
        self.engine.start()

    async def on_tick(self, counter: int) -> bool:
        if counter % SWEEP_TICKS == 0:
            self.connections.close_overdue()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.readiness.close(self._shutdown_error())
        await super().shutdown(sockets)

    def _shutdown_error(self) -> ApiError:
        if isinstance(self._failure, EngineError):
            return ApiError(503, "engine_failed", "the engine has failed, and the server is stopping")
        return ApiError(503, "server_shutting_down", "the server is stopping")

    @abstractmethod
    def _work(self) -> None:
        """The body of the engine's thread."""

    def _run_engine(self) -> None:
        try:
            self._work()
        except BaseException as error:
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        """Shut down with `error`, unless a shutdown has already begun."""
        if not self.should_exit:
            self._failure = error
            self.stop()


def _listen(host: str, port: int) -> socket.socket:
    try:
        choices = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(choices, key=lambda choice: choice[0] != socket.AF_INET)
        listener = socket.create_server(address[:2], family=family, backlog=BACKLOG)
    except UnicodeError:
        raise NinferError(f"cannot listen on {host[:100]!r}: it is no host name; choose another --host") from None
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise NinferError(f"port {port} is in use; stop what has it, or choose another --port") from None
        reason = (error.strerror or "").partition(" (")[0]
        raise NinferError(f"cannot listen on {host}:{port}: {reason}; choose another --host or --port") from None
    with suppress(OSError):  # Connections inherit it. asyncio sets it only on sockets that it made itself.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
