"""One request log for all replicas. A request is recorded by whoever ended it, and the front writes the file."""

import logging
from collections.abc import Callable
from pathlib import Path

from ninfer_cli.engine.service.job import Outcome
from ninfer_cli.server.http.context import RequestContext
from ninfer_cli.server.http.request_log import RequestLog
from ninfer_cli.server.replicas.heartbeat import Heartbeat, Recorded

REPLICA_LOST = "replica_lost"

log = logging.getLogger("ninfer")


class ReplicaRequestLog(RequestLog):
    def __init__(self, request_log: Path | None, send: Callable[[Heartbeat], None]) -> None:
        self._send = send
        super().__init__(request_log)

    def _append(self, text: str) -> None:
        if text:
            self._send(Recorded(text))


class RouterRequestLog(RequestLog):
    def record(self, context: RequestContext) -> None:
        if context.error is not None:
            super().record(context)

    def copy(self, line: str) -> None:
        try:
            self._append(line)
        except OSError as error:
            if not self._warned:
                log.warning("cannot write the request log %s: %s", self._path, error.strerror)
            self._warned = True

    def _count(self, context: RequestContext, outcomes: list[Outcome]) -> None:
        if context.error is not None and context.error.code == REPLICA_LOST:
            self.counts.update(("requests", "requests_failed"))
        else:
            super()._count(context, outcomes)
