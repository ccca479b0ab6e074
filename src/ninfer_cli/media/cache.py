"""Decoded clips by the digest of their source: agents resend the same images on every turn."""

import gc
import threading
from collections import OrderedDict
from weakref import WeakSet

from ninfer_cli.base.image import ImageInput
from ninfer_cli.media import limits
from ninfer_cli.media.clips import Clip
from ninfer_cli.media.errors import MediaBusyError


class ClipCache:
    """A thread-safe LRU cache."""

    def __init__(self) -> None:
        self._clips: OrderedDict[bytes, Clip] = OrderedDict()
        self._size = 0
        self._alive: WeakSet[ImageInput] = WeakSet()
        self._lock = threading.Lock()

    def get(self, key: bytes) -> Clip | None:
        with self._lock:
            if key in self._clips:
                self._clips.move_to_end(key)
            return self._clips.get(key)

    def put(self, key: bytes, clip: Clip) -> None:
        with self._lock:
            self._alive.update(clip.images)
            if key not in self._clips:
                self._clips[key] = clip
                self._size += _bytes_of(clip)
            while self._size > limits.CACHE_BYTES:
                self._size -= _bytes_of(self._clips.popitem(last=False)[1])

    def require_memory(self) -> None:
        """Refuse to decode while live images take `LIVE_BYTES`. Queued requests hold theirs even after eviction."""
        if self._is_full():
            gc.collect()  # The traceback of an old error may be all that holds some.
            if self._is_full():
                raise MediaBusyError("too many images and videos are waiting for the model; try again shortly")

    def _is_full(self) -> bool:
        with self._lock:
            return sum(image.patches.nbytes for image in self._alive) >= limits.LIVE_BYTES


def _bytes_of(clip: Clip) -> int:
    return sum(image.patches.nbytes for image in clip.images)
