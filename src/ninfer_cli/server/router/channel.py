"""The pipes between the router and a child, and the messages on them besides heartbeats."""

import pickle
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import IO, Any

from ninfer_cli.base.progress import Progress
from ninfer_cli.server.options import ServerOptions
from ninfer_cli.server.served_model import Loaded

ChildLoad = Callable[[Progress, Callable[[], None]], AbstractContextManager[Loaded]]
"""A `Load` that calls its second argument before it takes memory for the model. That call waits for room."""


@dataclass(frozen=True)
class Preload:
    """Tells a new child to import what a load will need."""

    function: Callable[[], None]


@dataclass(frozen=True)
class Start:
    options: ServerOptions
    load: ChildLoad
    log_level: int


@dataclass(frozen=True)
class Call:
    """In place of `Start`: the child sends `Returned` or `Failed`, and exits."""

    function: Callable[[], Any]


@dataclass(frozen=True)
class Returned:
    value: Any


@dataclass(frozen=True)
class Opened:
    """The child has read its model's header and tokenizer, and waits for `Room`."""


@dataclass(frozen=True)
class Room:
    """The models that had to make room are gone."""


@dataclass(frozen=True)
class Stop:
    """Tells a child to shut down as on SIGTERM."""

    with_router: bool


@dataclass(frozen=True)
class StoreCall:
    """A child's call of a method of the router's `ResponseStore`."""

    method: str
    arguments: tuple[Any, ...]


@dataclass(frozen=True)
class StoreReply:
    result: Any = None
    error: tuple[int, str, str, str | None] | None = None
    """The arguments of the `ApiError` that the call raised."""


class Channel:
    """Pickled messages over two pipes that no other process has."""

    def __init__(self, reader: IO[bytes], writer: IO[bytes]) -> None:
        self._reader = reader
        self._writer = writer
        self._sender = ThreadPoolExecutor(1, "channel")

    def __iter__(self) -> Iterator[Any]:
        """Yield messages until the other process has ended."""
        with self._reader, suppress(EOFError, pickle.UnpicklingError):
            while True:
                yield pickle.load(self._reader)

    def send(self, message: object) -> None:
        """Queue a message, from any thread. It is dropped if either end has closed."""
        data = pickle.dumps(message)
        with suppress(RuntimeError):
            self._sender.submit(self._write, data)

    def close(self) -> None:
        """Send what is queued, and close the writing end."""
        self._sender.shutdown()
        with suppress(OSError):
            self._writer.close()

    def _write(self, data: bytes) -> None:
        self._writer.write(data)
        self._writer.flush()
