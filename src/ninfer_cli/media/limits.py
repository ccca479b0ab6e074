"""How much a prompt's images and video may cost. docs/vision.md states these."""

import time

from ninfer_cli.base.memory import GIB, MIB
from ninfer_cli.media.errors import BudgetError, TooLargeError

MAX_ITEMS = 512
MAX_BYTES = 256 * MIB
MAX_TOKENS = 1 << 18
MAX_SECONDS = 120
"""The four limits above are for all the images and video of one prompt together."""

MAX_IMAGE_PIXELS = 8192 * 8192
MAX_FRAME_PIXELS = 8192 * 4352
MAX_ASPECT = 200
MAX_FRAMES = 108_000
"""The limit on a video's frames before sampling: an hour at 30 a second."""

FETCH_SECONDS = 30
FETCH_BYTES = 64 * MIB
MAX_REDIRECTS = 5

CACHE_BYTES = GIB
LIVE_BYTES = 4 * GIB
"""The limit on all decoded images that are cached or in use."""


class Budget:
    """The bytes and the time that one prompt's media may still use."""

    def __init__(self) -> None:
        self._bytes = 0
        self._deadline = time.monotonic() + MAX_SECONDS

    def spend(self, size: int) -> None:
        self._bytes += size
        if self._bytes > MAX_BYTES:
            raise BudgetError(f"the images and video take more than {MAX_BYTES // MIB} MiB; send fewer or smaller ones")

    def check_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise BudgetError(f"reading the images and video took over {MAX_SECONDS} s; send fewer or shorter ones")


def check_size(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise TooLargeError(f"it has {width:,} x {height:,} pixels, more than {max_pixels:,}; scale it down")
    if max(width, height) > MAX_ASPECT * min(width, height):
        raise TooLargeError(f"one of its sides is more than {MAX_ASPECT} times the other; crop it")
