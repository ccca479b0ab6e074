"""The model server. It binds its port, answers 503 while the engine's thread loads, and then serves."""

import logging
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress

from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.progress import Progress
from ninfer_cli.server.api.responses.store import ResponseStore
from ninfer_cli.server.app import make_app
from ninfer_cli.server.base_server import BaseServer, EngineError
from ninfer_cli.server.http.errors import origin_of
from ninfer_cli.server.http.request_log import RequestLog
from ninfer_cli.server.options import ServerOptions
from ninfer_cli.server.readiness import Readiness
from ninfer_cli.server.served_model import Loaded, ModelCard, ServedModel
from ninfer_cli.server.webui import with_web_page

log = logging.getLogger("ninfer")


Load = Callable[[Progress], AbstractContextManager[Loaded]]
"""Loads the model on the engine's thread. The progress callback raises if the server is stopping."""


class Server(BaseServer):
    def __init__(
        self,
        options: ServerOptions,
        load: Load,
        request_log: RequestLog | None = None,
        store: ResponseStore | None = None,
    ) -> None:
        readiness = Readiness()
        app = make_app(options, readiness, request_log or RequestLog(options.request_log), store)
        super().__init__(with_web_page(app, options), options, readiness)
        self._load = load
        self._watched: ServedModel | None = None

    async def on_tick(self, counter: int) -> bool:
        limit = self._options.stall_seconds
        since = self._watched.service.working_since if self._watched else None
        if limit and since is not None and time.monotonic() - since > limit:
            self._fail(EngineError(f"the GPU has not answered for {limit:g} s (NINFER_DEVICE_STALL_SECONDS)"))
        return await super().on_tick(counter)

    def _work(self) -> None:
        with suppress(_StoppingError), self._load(self._report) as loaded:
            self._serve_model(loaded)

    def _serve_model(self, loaded: Loaded) -> None:
        served = ServedModel(loaded, self._options, self._loop)
        self._watched = served if loaded.on_gpu else None
        self._closing_seconds = loaded.runtime.closing_seconds
        self.readiness.serving = served
        if self.should_exit:  # The shutdown may have begun too early to close this model.
            return
        self._announce(served.card)
        self.ready.set()
        try:
            served.service.run()
        except Exception as error:
            reason = error if isinstance(error, NinferError) else f"the engine failed: {origin_of(error)}"
            self._fail(EngineError(str(reason)))

    def _announce(self, card: ModelCard) -> None:
        log.info("serving %s at %s: %d slots, a context of %s", card.id, self.url, card.slots, f"{card.context:,}")

    def _report(self, phase: str, done: int, total: int, unit: str) -> None:
        if self.should_exit:
            raise _StoppingError
        self.readiness.report(phase, done, total, unit)


class _StoppingError(BaseException):
    """Unwinds a load, as Ctrl-C would."""
