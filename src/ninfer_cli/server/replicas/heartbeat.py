"""The Ray actor that queues the replicas' heartbeats for the router."""

import asyncio
from contextlib import suppress
from typing import Any

from ninfer_cli.server.proxy.heartbeat import Gone, Heartbeat, Loading

WATCH_SECONDS = 0.5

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
