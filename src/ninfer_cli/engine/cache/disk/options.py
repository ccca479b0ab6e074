"""The settings of the prefix cache's tier on disk."""

from dataclasses import dataclass
from pathlib import Path

from ninfer_cli.base.errors import NinferError

DEFAULT_GIB = 64
MAX_GIB = 1 << 20


@dataclass(frozen=True)
class DiskOptions:
    path: Path
    gib: float = DEFAULT_GIB
    """For the whole folder, whichever models and servers fill it."""
    restore: bool = False
    """Whether entries are read as well as written."""

    def __post_init__(self) -> None:
        if not 0 < self.gib <= MAX_GIB:
            raise NinferError(f"disk-kv-gib must be a number above 0 and up to {MAX_GIB:,}, not {self.gib:g}")
