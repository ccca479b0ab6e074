"""An upstream server: the model server, reporting its state to a router."""

import os
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ninfer_cli.base.errors import NinferError
from ninfer_cli.server.api.responses.store import ResponseStore
from ninfer_cli.server.http.errors import origin_of
from ninfer_cli.server.http.request_log import RequestLog
from ninfer_cli.server.options import ServerOptions
from ninfer_cli.server.proxy.heartbeat import Failed, Heartbeat, Loading, Ready, Recorded
from ninfer_cli.server.served_model import ModelCard
from ninfer_cli.server.server import Load, Server

PROGRESS_SECONDS = 0.25


class _SentRequestLog(RequestLog):
    """Sends its lines to the router, which writes the one file of all its upstreams."""

    def __init__(self, path: Path | None, send: Callable[[Heartbeat], None]) -> None:
        self._send = send
        super().__init__(path)

    def _append(self, text: str) -> None:
        if text:
            self._send(Recorded(text))


class UpstreamServer(Server):
    """The server listens on a free port of `host`. `serve_until_stopped` runs it, as does starting `thread`."""

    def __init__(
        self,
        options: ServerOptions,
        host: str,
        load: Load,
        send: Callable[[Heartbeat], None],
        store: ResponseStore | None = None,
    ) -> None:
        super().__init__(replace(options, host=host, port=0), load, _SentRequestLog(options.request_log, send), store)
        self.thread = threading.Thread(target=self.serve_until_stopped, name="server", daemon=True)
        self.problem: str | None = None
        self._send = send
        self._phase = ""
        self._reported_at = 0.0

    def serve_until_stopped(self) -> None:
        try:
            self.run_until_stopped()
        except BaseException as error:
            self.problem = reason_of(error)
            self._send(Failed(self.problem))

    def _announce(self, card: ModelCard) -> None:
        self._send(Ready(self.url, os.getpid(), card))

    def _report(self, phase: str, done: int, total: int, unit: str) -> None:
        super()._report(phase, done, total, unit)
        now = time.monotonic()
        if phase != self._phase or done >= total or now - self._reported_at > PROGRESS_SECONDS:
            self._phase, self._reported_at = phase, now
            self._send(Loading(phase, done, total, unit))


def reason_of(error: BaseException) -> str:
    match error:
        case NinferError() | OSError():
            return str(error)
        case MemoryError():
            return "out of memory; run fewer models or replicas, or use a smaller model or --max-context"
    return origin_of(error)
