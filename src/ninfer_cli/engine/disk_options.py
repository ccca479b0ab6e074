"""The settings of the prefix cache's tier on disk."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class DiskOptions:
    path: Path
