"""The router's view of its replicas, kept up to date by their heartbeats."""

import itertools
import logging
from collections import Counter
from contextlib import suppress
from dataclasses import astuple, dataclass, field

from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.progress import Progress
from ninfer_cli.engine.service.job import Outcome
from ninfer_cli.server.base_server import EngineError
from ninfer_cli.server.http.context import RequestContext
from ninfer_cli.server.http.errors import ApiError
from ninfer_cli.server.http.request_log import RequestLog
from ninfer_cli.server.proxy.heartbeat import Failed, Gone, Heartbeat, Loading, Logged, Ready, Recorded
from ninfer_cli.server.proxy.upstream import Upstream, tell
from ninfer_cli.server.readiness import Readiness, unavailable

REPLICA_LOST = "replica_lost"
MAX_FAILED_LOADS = 3
"""The router gives up after this many failed loads in a row for each replica, while none is ready."""
_CUT_SHORT = ("client_disconnected", "server_shutting_down")


class RouterRequestLog(RequestLog):
    """Records only the requests that the router ended itself. The replicas send the lines of the others."""

    def record(self, context: RequestContext) -> None:
        if context.error is not None:
            super().record(context)

    def _count(self, context: RequestContext, outcomes: list[Outcome]) -> None:
        if context.error is not None and context.error.code == REPLICA_LOST:
            self.counts.update(("requests", "requests_failed"))
        else:
            super()._count(context, outcomes)


@dataclass(eq=False)
class Replica(Upstream):
    id: str
    number: int
    """The lowest number that was free when the replica appeared."""
    state: Loading | Ready | Failed = field(default_factory=Loading)
    slots: int = 1
    counters: Counter[str] = field(default_factory=Counter)
    """The counters that the replica last reported."""


class ReplicaPool:
    """Only the event loop may use the pool."""

    def __init__(self, wanted: int, readiness: Readiness, request_log: RouterRequestLog, show: Progress) -> None:
        self.wanted = wanted
        self.request_log = request_log
        self.replicas: dict[str, Replica] = {}
        self.past_counters: Counter[str] = Counter()
        """The summed counters of the replicas that are gone."""
        self.loads = 0
        """How many loads have succeeded."""
        self._failed_loads = 0
        self._readiness = readiness
        self._show = show

    @property
    def ready(self) -> list[Replica]:
        return [replica for replica in self.replicas.values() if isinstance(replica.state, Ready)]

    @property
    def busy(self) -> bool:
        return any(replica.open for replica in self.replicas.values())

    def close(self, error: ApiError) -> None:
        for replica in self.replicas.values():
            replica.abort(error)

    def require(self) -> list[Replica]:
        """Return the ready replicas, or raise a 503 if there are none."""
        self._readiness.require()
        return self.ready

    def on_heartbeat(self, sender: str, heartbeat: Heartbeat) -> None:
        """Apply a heartbeat. Raise if failed loads mean that the router should give up."""
        if sender not in self.replicas:
            taken = {replica.number for replica in self.replicas.values()}
            self.replicas[sender] = Replica(sender, next(n for n in itertools.count() if n not in taken))
        replica = self.replicas[sender]
        match heartbeat:
            case Logged() | Recorded() if self._readiness.closed and any(code in heartbeat.text for code in _CUT_SHORT):
                pass  # The router ended that request first, and has recorded it.
            case Logged():
                tell(heartbeat.level, f"replica {replica.number}: {heartbeat.text}")
            case Recorded():
                self.request_log.write_line(heartbeat.text)
            case _ if not self._readiness.closed:
                self._change(replica, heartbeat)

    def _change(self, replica: Replica, heartbeat: Loading | Ready | Failed | Gone) -> None:
        before, name = replica.state, f"replica {replica.number}"
        if isinstance(heartbeat, Gone):
            del self.replicas[replica.id]
            self.past_counters.update(replica.counters)
            replica.abort(replica_lost())
        elif not isinstance(before, Failed):
            replica.state = heartbeat
        self._update_readiness()
        match heartbeat:
            case _ if isinstance(before, Failed):
                pass
            case Loading():
                with suppress(OSError):
                    self._show(f"{name}: {heartbeat.stage}", heartbeat.done, heartbeat.total, heartbeat.unit)
            case Ready():
                card = heartbeat.card
                replica.url, replica.slots = heartbeat.url, card.slots
                self.loads, self._failed_loads = self.loads + 1, 0
                tell(logging.INFO, f"{name} is ready: {card.slots} slots, a context of {card.context:,}")
            case _:
                reason = heartbeat.reason if isinstance(heartbeat, Failed) else "its process has ended"
                if isinstance(before, Loading):
                    self._on_failed_load(f"{name} could not load: {reason}")
                tell(logging.WARNING, f"{name} is down, and Ray will replace it: {reason}")

    def _on_failed_load(self, problem: str) -> None:
        if self.loads < self.wanted:
            raise NinferError(problem)
        self._failed_loads += 1
        if not self.ready and self._failed_loads >= MAX_FAILED_LOADS * self.wanted:
            raise EngineError(f"no replica is left, and {problem}")

    def _update_readiness(self) -> None:
        self._readiness.serving = self if self.ready else None
        loading = [replica.state for replica in self.replicas.values() if isinstance(replica.state, Loading)]
        self._readiness.report(*astuple(loading[0] if loading else Loading("waiting for a replica")))


def replica_lost() -> ApiError:
    return unavailable(REPLICA_LOST, "the replica that had this request has stopped; send it again")
