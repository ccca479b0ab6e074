"""Decides which entries to write, and when. Snapshots are large and disks wear, so most entries are not written."""

from collections import deque
from collections.abc import Callable

from ninfer_cli.base.memory import GIB
from ninfer_cli.engine.cache.prefix import SUPERSEDED, Entry
from ninfer_cli.ops.batch import PAGE_TOKENS

MIN_GAIN = 256
"""An entry's *gain* is the tokens that it adds to what the disk has. Below this, it waits for the shutdown."""
SURE_GAIN = 4096
"""An entry is written at once if it gains this many tokens, or if its new KV is as large as its snapshot."""
DELAY_SECONDS = 10.0
"""Other entries wait this long, and are skipped if their conversation has moved on."""
LAST_ENTRIES = 16
"""How many of the skipped entries are written at shutdown."""
MIN_ALLOWANCE = 64 * GIB
REFILL_SECONDS = 6 * 3600
"""Writes are limited by a token bucket as large as the budget, which refills in this time. Its lower half is kept for
entries that are written at once.
"""


class Backlog:
    """One thread may `offer` while another takes."""

    def __init__(self, gain: Callable[[Entry], int], snapshot_pages: int, budget: int, now: float) -> None:
        self._gain_over_disk = gain
        self._sure_gain = min(max(snapshot_pages * PAGE_TOKENS, MIN_GAIN), SURE_GAIN)
        self._fresh: deque[Entry] = deque()
        self._delayed: deque[tuple[float, Entry]] = deque()
        self._left: list[Entry] = []
        self._allowance = self._full = float(max(budget, MIN_ALLOWANCE))
        self._filled_at = now
        self._offered = self._decided = 0

    @property
    def pending(self) -> int:
        """Entries that are being written, or may be before the shutdown."""
        return self._offered - self._decided

    def offer(self, entry: Entry) -> None:
        self._offered += 1
        self._fresh.append(entry)

    def take(self, now: float, stopping: bool) -> Entry | None:
        """The entry to write now, if any. Call `done` after it."""
        self._allowance = min(self._allowance + (now - self._filled_at) * self._full / REFILL_SECONDS, self._full)
        self._filled_at = now
        while self._fresh:
            entry = self._fresh.popleft()
            gain = self._gain(entry)
            if gain >= self._sure_gain and self._allowance > 0:
                return entry
            if gain >= MIN_GAIN:
                self._delayed.append((now + DELAY_SECONDS, entry))
            else:
                self._skip(entry, gain)
        while self._delayed and (stopping or self._delayed[0][0] <= now):
            _, entry = self._delayed.popleft()
            gain = self._gain(entry)
            if gain >= MIN_GAIN and (stopping or self._allowance > self._full / 2):
                return entry
            self._skip(entry, gain)
        while stopping and self._left:
            if self._gain(entry := self._left.pop(0)):
                self._decided -= 1
                return entry
        return None

    def done(self, written_bytes: int) -> None:
        self._allowance -= written_bytes
        self._decided += 1

    def _gain(self, entry: Entry) -> int:
        return self._gain_over_disk(entry) if _matters(entry) else 0

    def _skip(self, entry: Entry, gain: int) -> None:
        if gain:
            self._left = [*(each for each in self._left if _matters(each) and each is not entry), entry][-LAST_ENTRIES:]
        self._decided += 1


def _matters(entry: Entry) -> bool:
    return not entry.forgotten and entry.priority != SUPERSEDED
