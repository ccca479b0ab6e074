"""A server's life: it binds, loads on the engine's thread while it answers 503, serves, and stops."""

import asyncio
import errno
import logging
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from types import FrameType

import uvicorn

from ninfer_cli.artifact.container import Artifact
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.progress import Progress
from ninfer_cli.engine.frontend import Frontend
from ninfer_cli.engine.runtime import Runtime
from ninfer_cli.server.app import make_app
from ninfer_cli.server.errors import ApiError, origin_of
from ninfer_cli.server.gateway import Gateway
from ninfer_cli.server.model_card import ModelCard
from ninfer_cli.server.options import ServerOptions
from ninfer_cli.server.readiness import Readiness

GRACE_SECONDS = 3
"""How long a stop waits for clients to take their last bytes, and again for the engine."""
CONFIRM_SECONDS = 5
IDLE_CONNECTION_SECONDS = 120
"""Longer than clients keep one, so that none sends on a connection that we are closing."""

log = logging.getLogger("ninfer")


class EngineError(NinferError):
    """The engine failed after the server had become ready."""


@dataclass(frozen=True)
class Loaded:
    artifact: Artifact
    frontend: Frontend
    runtime: Runtime
    on_gpu: bool


Load = Callable[[Progress], AbstractContextManager[Loaded]]
"""Called on the engine's thread. The progress raises if the server is stopping."""


class Server(uvicorn.Server):
    def __init__(self, options: ServerOptions, load: Load) -> None:
        self.readiness = Readiness()
        config = uvicorn.Config(
            make_app(options, self.readiness),
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="critical",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=IDLE_CONNECTION_SECONDS,
            timeout_graceful_shutdown=GRACE_SECONDS,
        )
        super().__init__(config)
        self.ready = threading.Event()
        self.engine = threading.Thread(target=self._run_engine, name="engine", daemon=True)
        self._options = options
        self._load = load
        self._listener = _listen(options.host, options.port)
        host, port = self._listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self._failure: BaseException | None = None
        self._watched = False
        self._interrupted_at = -float("inf")

    def run_until_stopped(self) -> None:
        """Raises what made loading fail, or `EngineError`. A hung `engine` may still be alive afterwards."""
        with self._listener:
            self.run([self._listener])
        if self.engine.is_alive():
            self.engine.join(GRACE_SECONDS)
        if self._failure is not None:
            raise self._failure
        if self.force_exit:
            raise KeyboardInterrupt

    def stop(self) -> None:
        """From any thread."""
        self.should_exit = True

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A Ctrl-C that would end open requests must be given twice. A signal during the stop cuts it short."""
        now, gateway = time.monotonic(), self.readiness.gateway
        if self.should_exit:
            self.force_exit = True
        elif sig == signal.SIGINT and gateway and gateway.busy and now - self._interrupted_at > CONFIRM_SECONDS:
            self._interrupted_at = now
            advice = f"requests are running; press Ctrl-C again within {CONFIRM_SECONDS} s to stop"
            self._loop.call_soon_threadsafe(log.warning, advice)
        else:
            self.stop()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._loop = asyncio.get_running_loop()
        await super().startup(sockets)
        log.info("listening on %s", self.url)
        self.engine.start()

    async def on_tick(self, counter: int) -> bool:
        gateway, limit = self.readiness.gateway, self._options.stall_seconds
        since = gateway.service.working_since if gateway and self._watched else None
        if limit and since is not None and time.monotonic() - since > limit:
            self._fail(EngineError(f"the GPU has not answered for {limit:g} s (NINFER_DEVICE_STALL_SECONDS)"))
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if isinstance(self._failure, EngineError):
            self.readiness.close(ApiError(503, "engine_failed", "the engine has failed, and the server is stopping"))
        else:
            self.readiness.close(ApiError(503, "server_shutting_down", "the server is stopping"))
        await super().shutdown(sockets)

    def _run_engine(self) -> None:
        try:
            with self._load(self._report) as loaded:
                self._serve_model(loaded)
        except _StoppingError:
            pass
        except BaseException as error:
            self._fail(error)

    def _serve_model(self, loaded: Loaded) -> None:
        card = ModelCard.of(loaded.artifact, loaded.runtime, self._options.model_id)
        gateway = Gateway(card, loaded.frontend, loaded.runtime, self._options, self._loop)
        self._watched = loaded.on_gpu
        self.readiness.gateway = gateway
        if self.should_exit:  # The stop may have come too early to see this gateway.
            return
        log.info("serving %s at %s: %d slots, a context of %s", card.id, self.url, card.slots, f"{card.context:,}")
        self.ready.set()
        try:
            gateway.service.run()
        except Exception as error:
            reason = error if isinstance(error, NinferError) else f"the engine failed: {origin_of(error)}"
            self._fail(EngineError(str(reason)))

    def _report(self, stage: str, done: int, total: int, unit: str) -> None:
        if self.should_exit:
            raise _StoppingError
        self.readiness.report(stage, done, total, unit)

    def _fail(self, error: BaseException) -> None:
        """What goes wrong in a stop that was asked for, or after a first failure, is of no interest."""
        if not self.should_exit:
            self._failure = error
            self.stop()


class _StoppingError(BaseException):
    """Unwinds a load, as Ctrl-C would."""


def _listen(host: str, port: int) -> socket.socket:
    try:
        choices = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(choices, key=lambda choice: choice[0] != socket.AF_INET)
        listener = socket.create_server(address[:2], family=family, backlog=2048)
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
