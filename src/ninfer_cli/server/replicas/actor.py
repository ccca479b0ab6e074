"""The Ray Serve deployment that runs a replica, and its heartbeats to the router."""

import asyncio
import logging
import os
import queue
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray import serve
from ray.exceptions import ActorDiedError, ActorUnavailableError

import ninfer_cli
from ninfer_cli.base.errors import NinferError
from ninfer_cli.server.options import ServerOptions
from ninfer_cli.server.proxy.heartbeat import Failed, Heartbeat, Logged
from ninfer_cli.server.proxy.reporting import UpstreamServer
from ninfer_cli.server.server import Load

BEAT_SECONDS = 1.0
POLL_SECONDS = 0.05
CLOSE_SECONDS = 30

log = logging.getLogger("ninfer")


@dataclass(frozen=True)
class ReplicaConfig:
    options: ServerOptions
    load: Load
    folder: str
    """The router's working directory, which relative paths start from."""
    log_level: int
    version: str


class ModelReplica:
    """Ray counts a replica as started once the model has loaded, and as healthy while its server runs."""

    async def __init__(self, config: ReplicaConfig, heartbeats: Any) -> None:  # type: ignore[misc]
        self._member: UpstreamServer | None = None
        self._sender = sender = _HeartbeatSender(heartbeats)
        if config.version != ninfer_cli.__version__:
            problem = f"its machine has ninfer {ninfer_cli.__version__}; install {config.version} on every node"
            sender.send(Failed(problem))
        else:
            with suppress(OSError):
                os.chdir(config.folder)
            log.handlers, log.propagate = [sender], False
            log.setLevel(config.log_level)
            self._member = member = UpstreamServer(
                config.options, ray.util.get_node_ip_address(), config.load, sender.send
            )
            member.thread.start()
            while member.thread.is_alive() and not member.ready.is_set():
                await asyncio.sleep(POLL_SECONDS)
        try:
            await self.check_health()
        except NinferError:
            await asyncio.to_thread(sender.close)
            raise

    async def check_health(self) -> None:
        if self._member is None or not self._member.thread.is_alive():
            raise NinferError((self._member and self._member.problem) or "its server is not running")

    async def __del__(self) -> None:
        """Ray Serve awaits this before it ends the process."""
        if self._member is not None:
            self._member.stop()
            await asyncio.to_thread(self._member.thread.join)
        await asyncio.to_thread(self._sender.close)


class _HeartbeatSender(logging.Handler):
    """Sends a replica's heartbeats and log records in order, from a thread of its own."""

    def __init__(self, heartbeats: Any) -> None:
        super().__init__()
        self._heartbeats = heartbeats
        self._context = serve.get_replica_context()
        self._actor = ray.get_runtime_context().current_actor
        self._unsent: queue.SimpleQueue[Heartbeat] = queue.SimpleQueue()
        self._closing = threading.Event()
        self.send = self._unsent.put
        self._thread = threading.Thread(target=self._run, name="heartbeats", daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        self.send(Logged(record.levelno, record.getMessage()))

    def close(self) -> None:
        self._closing.set()
        self._thread.join(CLOSE_SECONDS)

    def _run(self) -> None:
        """Delete the application if the queue has died with its router, or the replicas would keep their GPUs."""
        sender = self._context.replica_tag
        try:
            self._call("watch", sender, self._actor)
            while not (self._closing.is_set() and self._unsent.empty()):
                self._call("put", sender, self._gather())
        except ActorDiedError:  # On another thread, as the deletion waits for this one.
            threading.Thread(target=serve.delete, args=[self._context.app_name], daemon=True).start()

    def _call(self, method: str, *arguments: object) -> None:
        while True:
            try:
                ray.get(getattr(self._heartbeats, method).remote(*arguments))
                return
            except ActorUnavailableError:
                time.sleep(BEAT_SECONDS)

    def _gather(self) -> list[Heartbeat]:
        for _ in range(round(BEAT_SECONDS / POLL_SECONDS)):
            if self._closing.wait(POLL_SECONDS) or not self._unsent.empty():
                break
        return [self._unsent.get() for _ in range(self._unsent.qsize())]
