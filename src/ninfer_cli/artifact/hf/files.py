"""The files of a checkpoint, wherever they come from."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

CONFIG = "config.json"


@dataclass(frozen=True)
class Files:
    label: str
    """The folder or repository, for messages."""
    name: str
    find: Callable[[str], Path | None]
    """Gives the local path of a file, or None if the checkpoint has no such file."""
    commit: str | None = None
