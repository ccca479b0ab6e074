"""Carries memory from one device to another through the host, in order with the work of both."""

from collections.abc import Callable, Sequence

import numpy as np

from ninfer_cli.gpu.device import Bytes, Device, Pointer
from ninfer_cli.ops.cuda.runtime.workspace import Buffer


class Link:
    """A link needs no peer access, which most desktop cards lack. With pinned memory the host never waits for it."""

    def __init__(self, sender: Device, receiver: Device) -> None:
        self._sender, self._receiver = sender, receiver
        self._size = 0
        self._host: Bytes
        self._pageable = False
        self._emptied: Callable[[], None] | None = None

    def reserve(self, sources: Sequence[Buffer]) -> None:
        self._size = max(self._size, sum(source.size for source in sources))

    def start(self) -> None:
        pinned = self._sender.pinned(self._size) if self._size else None
        self._pageable = pinned is None
        self._host = np.empty(self._size, np.uint8) if pinned is None else pinned

    def carry(self, sources: Sequence[Buffer], targets: Sequence[Pointer]) -> None:
        if self._emptied is not None:
            self._sender.follow(self._emptied)
        rest, pieces = self._host, []
        for source in sources:
            pieces.append(rest[: source.size])
            rest = rest[source.size :]
            self._sender.download(pieces[-1], source.pointer)
        filled = self._sender.mark()
        if self._pageable:
            filled()  # The driver may read pageable memory as soon as an upload is queued.
        else:
            self._receiver.follow(filled)
        for piece, target in zip(pieces, targets, strict=True):
            self._receiver.upload(target, piece)
        self._emptied = self._receiver.mark()
