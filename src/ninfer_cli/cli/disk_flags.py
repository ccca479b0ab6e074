"""The flags of the prefix cache's tier on disk."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ninfer_cli.engine.disk_options import DiskOptions


@dataclass(frozen=True)
class Flags:
    def chosen(self) -> "DiskOptions | None":
        return None


DEFAULTS = Flags()
