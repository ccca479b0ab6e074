"""The actor that replicas write to and the front reads. Ray cannot call a driver."""

import asyncio
from contextlib import suppress
from typing import Any

from ray.exceptions import ActorDiedError, RayActorError

from ninfer_cli.server.replicas.heartbeat import Gone, Letter, Loading, News

WATCH_SECONDS = 0.5


class Mailbox:
    def __init__(self) -> None:
        self._letters: list[Letter] = []
        self._arrived = asyncio.Event()
        self._watches: dict[str, asyncio.Task[None]] = {}

    async def watch(self, sender: str, actor: Any) -> None:
        if sender not in self._watches:
            self._watches[sender] = asyncio.create_task(self._await_death(sender, actor))
            await self.put(sender, [Loading("starting", 0, 0, "")])

    async def put(self, sender: str, news: list[News]) -> None:
        if news and sender in self._watches:
            self._letters += [(sender, each) for each in news]
            self._arrived.set()

    async def take(self, seconds: float) -> list[Letter]:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._arrived.wait(), seconds)
        self._arrived.clear()
        letters, self._letters = self._letters, []
        return letters

    async def _await_death(self, sender: str, actor: Any) -> None:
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
