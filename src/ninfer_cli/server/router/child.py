"""A child process as the router sees it."""

import asyncio
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import IO, TypeVar, cast

from ninfer_cli.base.errors import NinferError
from ninfer_cli.server.api.responses.store import ResponseStore
from ninfer_cli.server.http.errors import as_api_error
from ninfer_cli.server.proxy.heartbeat import Failed, Gone, Heartbeat
from ninfer_cli.server.proxy.upstream import Upstream
from ninfer_cli.server.router.channel import Call, Channel, Opened, Preload, Returned, StoreCall, StoreReply

CALL_SECONDS = 120

Result = TypeVar("Result")


class Child(Upstream):
    """It starts with no model and imports what it needs, so that one can be kept ready. Only the loop may use it."""

    def __init__(self, preload: Callable[[], None], store: ResponseStore) -> None:
        super().__init__()
        self._loop = asyncio.get_running_loop()
        self._store = store
        self.ended: asyncio.Future[None] = self._loop.create_future()
        """Done once the process has gone, and its GPU memory with it."""
        self.on_heartbeat: Callable[[Heartbeat | Opened], None] = lambda heartbeat: None
        self._process = process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.child_main"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # Ctrl-C is for the router, which may want it pressed twice.
        )
        self._channel = Channel(cast(IO[bytes], process.stdout), cast(IO[bytes], process.stdin))
        self.send = self._channel.send
        self.send(Preload(preload))
        threading.Thread(target=self._listen, name="child", daemon=True).start()

    @property
    def ending(self) -> str:
        """How the process ended, in words."""
        code = self._process.returncode
        return f"its process was ended by signal {-code}" if code < 0 else f"its process exited with code {code}"

    async def call(self, function: Callable[[], Result]) -> Result:
        """Use the child up for one call. Its failure raises `NinferError`."""
        messages: list[object] = []
        self.on_heartbeat = messages.append
        self.send(Call(function))
        try:
            await asyncio.wait([self.ended], timeout=CALL_SECONDS)
        finally:
            self.kill()
        for message in messages:
            if isinstance(message, Returned):
                return cast(Result, message.value)
            if isinstance(message, Failed):
                raise NinferError(message.reason)
        raise NinferError(self.ending if self.ended.done() else f"it took over {CALL_SECONDS} s")

    def kill(self) -> None:
        self._process.kill()

    def _listen(self) -> None:
        try:
            for message in self._channel:
                if isinstance(message, StoreCall):
                    self.send(self._reply(message))
                else:
                    self._hand_over(message)
        finally:
            self._channel.close()
            self._process.wait()
            self._hand_over(Gone())

    def _hand_over(self, heartbeat: Heartbeat | Opened) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._deliver, heartbeat)

    def _reply(self, call: StoreCall) -> StoreReply:
        try:
            return StoreReply(getattr(self._store, call.method)(*call.arguments))
        except Exception as problem:
            error = as_api_error(problem)
            return StoreReply(error=(error.status, error.code, error.message, error.param))

    def _deliver(self, heartbeat: Heartbeat | Opened) -> None:
        if isinstance(heartbeat, Gone):
            self.ended.set_result(None)
        self.on_heartbeat(heartbeat)
