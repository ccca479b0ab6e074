"""Decides which models are loaded, and when a request may reach its model.

Requests that cannot go at once wait in one queue. The model of the oldest is loaded next, and loads never overlap. If
room has to be made and no model is idle, one is *held*: it finishes its requests and takes no new ones. A model that
has just loaded takes all that wait for it. So each wait is bounded by the swaps that were asked for before it.
"""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from ninfer_cli.base.errors import NinferError
from ninfer_cli.engine.service.worker import OverloadedError, QueueTimeoutError
from ninfer_cli.server.http.errors import ApiError
from ninfer_cli.server.options import ServerOptions
from ninfer_cli.server.proxy.heartbeat import Failed, Gone, Heartbeat, Loading, Logged, Ready, Recorded
from ninfer_cli.server.proxy.upstream import tell
from ninfer_cli.server.readiness import unavailable
from ninfer_cli.server.router.channel import Opened, Room, Start, Stop
from ninfer_cli.server.router.child import Child, Result
from ninfer_cli.server.router.offer import Offer
from ninfer_cli.server.router.redaction import without_folders
from ninfer_cli.server.served_model import ModelCard

STOP_SECONDS = 45
"""A child that was told to stop is killed after this long. Saving its disk cache takes up to 30 s."""
SILENT_SECONDS = 600
"""A load that reports no progress for this long is given up, since all other loads wait for it."""
WAITING_FOR_ROOM = Loading("waiting for another model to unload")

Status = Literal["unloaded", "loading", "loaded", "unloading"]
Turn = asyncio.Future[Child | ApiError]
"""A request's place in the queue, and then its claim on the model."""

log = logging.getLogger("ninfer")


@dataclass(eq=False)
class Model:
    offer: Offer
    status: Status = "unloaded"
    child: Child | None = None
    card: ModelCard | None = None
    """From its last load."""
    failure: str | None = None
    """Why its last load or run failed, in words for clients."""
    progress: Loading = field(default_factory=Loading)
    users: set[Turn] = field(default_factory=set)
    used_at: float = 0.0
    idle_seconds: float = math.inf
    """It is unloaded when it has been idle for this long."""
    dismissed: bool = False
    """It was asked to unload, and does so when its requests have ended."""
    opened: bool = False
    has_room: bool = False
    deadline: float = math.inf
    """When a child that is loading or unloading is killed."""
    _facts: dict[str, asyncio.Future[Any]] = field(default_factory=dict)

    async def remembered(self, key: str, compute: Callable[[], Awaitable[Result]]) -> Result:
        """Compute a fact about the model's file once, however many ask at a time. An error is not kept."""
        known = self._facts.get(key)
        if known is None or (known.done() and known.exception()):
            known = self._facts[key] = asyncio.ensure_future(compute())
        result: Result = await asyncio.shield(known)
        return result


class ModelPool:
    """Only the event loop may use the pool. `advance` must also be called now and then, as time passes."""

    def __init__(
        self, limit: int, options: ServerOptions, spawn: Callable[[], Child], record: Callable[[str, str], None]
    ) -> None:
        """`limit` is the most models that are loaded together, or 0. `record` takes an id and a request log's line."""
        self.models: dict[str, Model] = {}
        self.watchers: list[Callable[[Model], None]] = []
        """Each is called when a model's status or progress has changed."""
        self.closed: ApiError | None = None
        self._limit = limit or math.inf
        self._max_waiting = max(options.max_pending_requests, 1)
        self._wait_seconds = options.pending_timeout_ms / 1000
        self._spawn = spawn
        self._record = record
        self._waiting: dict[Turn, Model] = {}
        self._held: Model | None = None
        self._spare: Child | None = None
        self._children: set[Child] = set()
        self._calling = asyncio.Lock()

    @property
    def busy(self) -> bool:
        return bool(self._waiting) or any(model.users for model in self.models.values())

    @property
    def waiting(self) -> list[Model]:
        """The model of each waiting request, oldest first."""
        return list(self._waiting.values())

    @property
    def children(self) -> list[Child]:
        """The children that have not ended."""
        return list(self._children)

    def offer(self, offers: list[Offer]) -> None:
        """Take a new list of offers. A model that runs or is waited for keeps its old one."""
        in_use = {*self._waiting.values(), *self._having("loading", "loaded", "unloading")}
        models = {model.offer.id: model for model in in_use}
        for offer in offers:
            old = self.models.get(offer.id)
            unchanged = old and (old.offer.path, old.offer.modified) == (offer.path, offer.modified)
            models.setdefault(offer.id, old if old and unchanged else Model(offer))
        self.models = dict(sorted(models.items()))

    @asynccontextmanager
    async def using(
        self, model: Model, *others: asyncio.Future[ApiError], idle_seconds: float | None = None, patient: bool = False
    ) -> AsyncIterator[Child]:
        """Wait until the model is loaded, and keep it so during the block. If one of `others` ends first, it raises.

        `idle_seconds` replaces the model's own until it is unloaded. A `patient` wait has no limits.
        """
        if self.closed:
            raise self.closed
        if not (patient or self._admits(model)) and len(self._waiting) >= self._max_waiting:
            raise OverloadedError("too many requests are waiting for models to load; try again shortly")
        model = self.models.setdefault(model.offer.id, model)
        turn: Turn = asyncio.get_running_loop().create_future()
        self._waiting[turn] = model
        try:
            self.advance()
            ends: list[asyncio.Future[Any]] = [*others, turn]
            if not turn.done():
                seconds = None if patient else self._wait_seconds
                await asyncio.wait(ends, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
            outcome = next((each.result() for each in ends if each.done()), None)
            if outcome is None:
                waited = f"waited {self._wait_seconds:g} s for {model.offer.id} to load"
                raise QueueTimeoutError(f"the request {waited}; try again, or raise --pending-timeout-ms")
            if isinstance(outcome, ApiError):
                raise outcome
            if idle_seconds is not None:
                model.idle_seconds = idle_seconds
            yield outcome
        finally:
            self._waiting.pop(turn, None)
            if turn in model.users:
                model.users.remove(turn)
                model.used_at = time.monotonic()
            self.advance()

    async def unload(self, model: Model, *others: asyncio.Future[ApiError]) -> None:
        """Unload the model once the requests that it has, or is being loaded for, have ended."""
        if child := model.child:
            model.dismissed = True
            self.advance()
            ends: list[asyncio.Future[Any]] = [child.ended, *others]
            await asyncio.wait(ends, timeout=self._wait_seconds, return_when=asyncio.FIRST_COMPLETED)
            if not child.ended.done():
                busy = QueueTimeoutError(f"{model.offer.id} still has requests, and is unloaded when they end")
                raise next((each.result() for each in others if each.done()), busy)

    async def call_in_child(self, function: Callable[[], Result]) -> Result:
        """Calls take turns, each in a process of its own."""
        async with self._calling:
            if self.closed:
                raise self.closed
            child = self._take_child()
            self.keep_spare()
            try:
                return await child.call(function)
            except NinferError as error:
                raise self.closed or error from None

    def close(self, error: ApiError) -> None:
        """Refuse what waits, and stop every child. Children end their open requests themselves."""
        self.closed = error
        for model in self.models.values():
            self._answer(model, error)
            if model.status in ("loading", "loaded"):
                self._stop(model, "the server is stopping")
        for child in self._children - {model.child for model in self.models.values()}:
            child.kill()

    def keep_spare(self) -> None:
        """Have a child ready for the next load, which then pays for no start of Python and no imports."""
        if not self.closed and self._spare not in self._children:
            try:
                self._spare = self._new_child()
            except OSError:  # The next load tries again, and reports it.
                self._spare = None

    def advance(self) -> None:
        now = time.monotonic()
        for model in self._having("loading", "unloading"):
            if model.child and now > model.deadline:
                if model.status == "loading":
                    self._fail(model, f"it made no progress for {SILENT_SECONDS} s")
                model.child.kill()
        if self.closed:
            return
        for model in self._having("loaded"):
            if not model.users and (model.dismissed or now - model.used_at >= model.idle_seconds):
                self._stop(model, "asked to" if model.dismissed else f"idle for {model.idle_seconds:g} s")
        self._held = self._advance_load()
        for model in self._having("loading"):
            if model.opened and not model.has_room and model.progress != WAITING_FOR_ROOM:
                self._report(model, WAITING_FOR_ROOM)
        for model in set(self._waiting.values()):
            if model.child and self._admits(model):
                self._answer(model, model.child)

    def _advance_load(self) -> Model | None:
        """Begin the next load, or make room for the one that has begun. Returns the model to hold."""
        loading = next(iter(self._having("loading")), None)
        if loading and not loading.has_room and loading not in self._waiting.values():
            self._stop(loading, "no request waits for it any more")
            loading = None
        if loading is None:
            loading = next((model for model in self._waiting.values() if model.status != "loaded"), None)
            if loading is None or loading.status == "unloading":
                return None
            self._start(loading)
        # A file that has never loaded, or has failed, must first open. Others open while room is made.
        trusted = loading.opened or (loading.card and not loading.failure)
        if loading.has_room or loading.child is None or not trusted:
            return None
        if len(loaded := self._having("loaded")) >= self._limit:
            leaving = min(loaded, key=self._claim_to_stay)
            if leaving.users:
                return leaving
            self._stop(leaving, f"to make room for {loading.offer.id}")
        if not self._having("unloading"):
            loading.has_room, loading.deadline = True, time.monotonic() + SILENT_SECONDS
            loading.child.send(Room())
            self._report(loading, Loading())
        return None

    def _claim_to_stay(self, model: Model) -> tuple[bool, bool, bool, float]:
        """The longest idle model leaves first. Among busy ones the choice stands, or none might ever fall idle."""
        return bool(model.users), not model.dismissed, model is not self._held, model.used_at

    def _admits(self, model: Model) -> bool:
        return model.status == "loaded" and not model.dismissed and model is not self._held

    def _having(self, *statuses: Status) -> list[Model]:
        return [model for model in self.models.values() if model.status in statuses]

    def _answer(self, model: Model, outcome: Child | ApiError) -> None:
        """End the wait of all the model's requests."""
        for turn in [turn for turn, wanted in self._waiting.items() if wanted is model]:
            del self._waiting[turn]
            turn.set_result(outcome)
            if not isinstance(outcome, ApiError):
                model.users.add(turn)

    def _new_child(self) -> Child:
        child = self._spawn()
        self._children.add(child)
        child.ended.add_done_callback(lambda _: self._children.discard(child))
        return child

    def _take_child(self) -> Child:
        spare, self._spare = self._spare, None
        return spare if spare and not spare.ended.done() else self._new_child()

    def _start(self, model: Model) -> None:
        try:
            child = self._take_child()
        except OSError as error:
            self._fail(model, f"no process could be started for it: {error.strerror}")
            return
        tell(logging.INFO, f"loading {model.offer.id}")
        model.child, model.dismissed, model.opened, model.has_room = child, False, False, False
        model.used_at = time.monotonic()
        model.progress, model.deadline = Loading(), model.used_at + SILENT_SECONDS
        child.on_heartbeat = partial(self._on_heartbeat, model, child)
        child.send(Start(model.offer.options, model.offer.load, log.getEffectiveLevel()))
        self._set(model, "loading")

    def _stop(self, model: Model, reason: str) -> None:
        if not self.closed:
            tell(logging.INFO, f"unloading {model.offer.id}: {reason}")
        if model.child and model.status == "loaded":
            model.child.send(Stop(with_router=self.closed is not None))
        elif model.child:
            model.child.kill()
        self._set(model, "unloading")

    def _fail(self, model: Model, reason: str) -> None:
        """A failed load refuses the requests that waited for it. After a crash they wait for the next load."""
        id, model.failure = model.offer.id, without_folders(reason, model.offer.path)
        if model.status == "loaded":
            tell(logging.WARNING, f"{id} has crashed, and the next request for it loads it again: {reason}")
        else:
            tell(logging.WARNING, f"{id} could not load: {reason}")
            self._answer(model, ApiError(503, "model_load_failed", f"{id} could not load: {model.failure}", "model"))
        self._set(model, "unloading" if model.child else "unloaded")

    def _set(self, model: Model, status: Status) -> None:
        if status == "unloading":
            model.deadline = time.monotonic() + STOP_SECONDS
        model.status = status
        self._report(model, model.progress)

    def _report(self, model: Model, progress: Loading) -> None:
        model.progress = progress
        for watcher in self.watchers:
            watcher(model)

    def _on_heartbeat(self, model: Model, child: Child, heartbeat: Heartbeat | Opened) -> None:
        if isinstance(heartbeat, Logged):
            tell(heartbeat.level, f"{model.offer.id}: {heartbeat.text}")
        elif isinstance(heartbeat, Recorded):
            self._record(model.offer.id, heartbeat.text)
        else:
            self._change(model, child, heartbeat)
            self.advance()
            self.keep_spare()

    def _change(self, model: Model, child: Child, heartbeat: Opened | Loading | Ready | Failed | Gone) -> None:
        id, now = model.offer.id, time.monotonic()
        match heartbeat:
            case Gone():
                if model.status != "unloading":
                    self._fail(model, child.ending)
                model.child = None
                self._set(model, "unloaded")
            case Failed() if model.status != "unloading":
                self._fail(model, heartbeat.reason)
            case _ if model.status != "loading":
                pass
            case Opened() if not model.has_room:
                model.opened, model.deadline = True, math.inf
            case Loading():
                model.deadline = now + SILENT_SECONDS
                self._report(model, heartbeat)
            case Ready(card=card):
                took = f"{now - model.used_at:.1f} s"
                tell(logging.INFO, f"loaded {id} in {took}: {card.slots} slots, a context of {card.context:,}")
                child.url, model.card, model.failure, model.used_at = heartbeat.url, card, None, now
                model.idle_seconds = model.offer.idle_seconds or math.inf
                self._set(model, "loaded")
                self._answer(model, child)


def model_lost() -> ApiError:
    return unavailable("model_lost", "the model's process has ended; send the request again to load it afresh")
