"""What the tier has done, and what it has had to say."""

import logging
import threading
from pathlib import Path

from ninfer_cli.base.errors import NinferError
from ninfer_cli.engine.cache.disk.formats import DamagedError

log = logging.getLogger("ninfer")


class DiskStats:
    def __init__(self, root: Path) -> None:
        self.writes = self.written_bytes = self.restores = self.restored_tokens = self.failures = 0
        self._root = root
        self._logged: set[tuple[str, type, int | None]] = set()
        self._failing = threading.Lock()

    def fail(self, action: str, error: Exception) -> None:
        """Count a failure, from any thread. Each kind of failure is logged once."""
        kind = action, type(error), error.errno if isinstance(error, OSError) else None
        with self._failing:
            self.failures += 1
            if kind in self._logged:
                return
            self._logged.add(kind)
        if isinstance(error, OSError):
            reason = error.strerror or str(error)
        elif isinstance(error, DamagedError):
            reason = f"a file is damaged ({error})"
        else:
            reason = str(error) if isinstance(error, NinferError) else repr(error)
        log.warning("cannot %s the prefix cache in %s, which costs only a miss: %s", action, self._root, reason)
