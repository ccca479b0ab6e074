"""The program of a child: the model server, which takes its orders from stdin and reports on stdout."""

import logging
import os
import queue
import sys
import threading
from typing import Any, NoReturn

from ninfer_cli.server.api.common.fields import Json
from ninfer_cli.server.api.responses.store import ResponseStore, referred_response
from ninfer_cli.server.http.errors import ApiError
from ninfer_cli.server.proxy.heartbeat import Failed, Logged
from ninfer_cli.server.proxy.reporting import UpstreamServer, reason_of
from ninfer_cli.server.router.channel import (
    Call,
    Channel,
    Opened,
    Preload,
    Returned,
    Room,
    Start,
    Stop,
    StoreCall,
    StoreReply,
)

LOOPBACK = "127.0.0.1"

log = logging.getLogger("ninfer")


class _RouterStore(ResponseStore):
    """The router's store as worker threads use it to make a response. The router answers the other routes itself."""

    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self.replies: queue.SimpleQueue[StoreReply] = queue.SimpleQueue()
        self._channel = channel

    def put(self, response: Json, inputs: list[Json]) -> bool:
        return bool(self._call("put", response, inputs))

    def history(self, response_id: str) -> list[Json]:
        return list(self._call("history", response_id))

    def resolve(self, inputs: list[Json]) -> list[Json]:
        return list(self._call("resolve", inputs)) if any(map(referred_response, inputs)) else inputs

    def _call(self, method: str, *arguments: object) -> Any:
        with self._lock:
            self._channel.send(StoreCall(method, arguments))
            reply = self.replies.get()
        if reply.error:
            raise ApiError(*reply.error)
        return reply.result


class _SentLog(logging.Handler):
    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        self._channel.send(Logged(record.levelno, record.getMessage()))


class _ChildServer(UpstreamServer):
    _address_level = logging.DEBUG  # No client can use its port.
    with_router = False

    def _fail(self, error: BaseException) -> None:
        """Report at once, so that the router holds new requests for the next load."""
        if not self.should_exit:
            self._send(Failed(reason_of(error)))
        super()._fail(error)

    def _shutdown_error(self) -> ApiError:
        if self.with_router:
            return super()._shutdown_error()
        if self._failure is None:
            return ApiError(503, "model_not_loaded", "the model is being unloaded; a request for it loads it again")
        return ApiError(503, "engine_failed", "the model's engine has failed; send the request again to load it afresh")


class _Program:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._store = _RouterStore(channel)
        self._orders: queue.SimpleQueue[Preload | Start | Call] = queue.SimpleQueue()
        self._room = threading.Event()
        self._server: _ChildServer | None = None

    def run(self) -> None:
        threading.Thread(target=self._listen, name="orders", daemon=True).start()
        while isinstance(order := self._orders.get(), Preload):
            order.function()
        log.handlers, log.propagate = [_SentLog(self._channel)], False
        try:
            if isinstance(order, Call):
                self._channel.send(Returned(order.function()))
            else:
                self._serve(order)
        except Exception as error:
            self._channel.send(Failed(reason_of(error)))

    def _serve(self, start: Start) -> None:
        log.setLevel(start.log_level)
        self._server = _ChildServer(
            start.options,
            LOOPBACK,
            lambda progress: start.load(progress, self._wait_for_room),
            self._channel.send,
            self._store,
        )
        self._server.serve_until_stopped()

    def _wait_for_room(self) -> None:
        self._channel.send(Opened())
        self._room.wait()

    def _listen(self) -> None:
        """The pipe closes when the router ends, however it ends. The child then leaves at once."""
        try:
            for message in self._channel:
                if isinstance(message, StoreReply):
                    self._store.replies.put(message)
                elif isinstance(message, Room):
                    self._room.set()
                elif isinstance(message, Stop) and self._server:
                    self._server.with_router = message.with_router
                    self._server.stop()
                else:
                    self._orders.put(message)
        finally:
            os._exit(1)


def main() -> NoReturn:
    """Exits without the interpreter's clean-up, which the next model would wait for and a hung GPU could block."""
    channel = Channel(os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # What a library prints must not be taken for a message.
    try:
        _Program(channel).run()
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    channel.close()
    os._exit(0)


if __name__ == "__main__":
    main()
