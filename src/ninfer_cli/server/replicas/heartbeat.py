"""The heartbeats that replicas send to the router, and the Ray actor that queues them."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

WATCH_SECONDS = 0.5


@dataclass(frozen=True)
class Loading:
    stage: str = "starting"
    """The phase of loading. The fields are also the keys of `progress` in /stats."""
    done: int = 0
    total: int = 0
    unit: str = ""


@dataclass(frozen=True)
class Ready:
    url: str
    pid: int
    model: str
    slots: int
    context: int


@dataclass(frozen=True)
class Logged:
    level: int
    text: str


@dataclass(frozen=True)
class Recorded:
    """A line of the request log."""

    text: str


@dataclass(frozen=True)
class Failed:
    """The replica's load or engine has failed. It has answered its open requests."""

    reason: str


@dataclass(frozen=True)
class Gone:
    """Ray reports that the replica's process has ended. No heartbeat follows."""


Heartbeat = Loading | Ready | Logged | Recorded | Failed | Gone
Envelope = tuple[str, Heartbeat]
"""A heartbeat with its sender's id. A replica that replaces another has a new id."""


class HeartbeatQueue:
    def __init__(self) -> None:
        self._envelopes: list[Envelope] = []
        self._arrived = asyncio.Event()
        self._watches: dict[str, asyncio.Task[None]] = {}

    async def watch(self, sender: str, actor: Any) -> None:
        if sender not in self._watches:
            self._watches[sender] = asyncio.create_task(self._await_death(sender, actor))
            await self.put(sender, [Loading()])

    async def put(self, sender: str, heartbeats: list[Heartbeat]) -> None:
        if heartbeats and sender in self._watches:
            self._envelopes += [(sender, each) for each in heartbeats]
            self._arrived.set()

    async def take(self, seconds: float) -> list[Envelope]:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._arrived.wait(), seconds)
        self._arrived.clear()
        envelopes, self._envelopes = self._envelopes, []
        return envelopes

    async def _await_death(self, sender: str, actor: Any) -> None:
        from ray.exceptions import ActorDiedError, RayActorError

        while True:
            try:
                await actor.__ray_ready__.remote()
            except ActorDiedError:
                break
            except RayActorError:  # Out of reach for now. Ray decides when to give it up.
                pass
            await asyncio.sleep(WATCH_SECONDS)
        await self.put(sender, [Gone()])
        del self._watches[sender]
