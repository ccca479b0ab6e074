"""The flags of the prefix cache's tier on disk."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from ninfer_cli.base.errors import NinferError
from ninfer_cli.cli.flags.common import option, path_option, switch
from ninfer_cli.cli.terminal.console import log

if TYPE_CHECKING:
    from ninfer_cli.engine.options import DiskOptions

Folder = Annotated[Path | None, path_option("--disk-kv-path", "DIR", "Write cached conversations to this folder.")]
Budget = Annotated[float | None, option("--disk-kv-gib", "N", "The most that it holds, 64 GiB by default.")]
Restore = Annotated[bool, switch("disk-kv-restore", "Resume from it too. Without this it is only written.")]


@dataclass(frozen=True)
class Flags:
    """Use as `disk: disk_flags.Flags = disk_flags.DEFAULTS`, under `with_flag_groups`."""

    disk_kv_path: Folder = None
    disk_kv_gib: Budget = None
    disk_kv_restore: Restore = False

    def chosen(self) -> "DiskOptions | None":
        from ninfer_cli.engine.options import DEFAULT_DISK_GIB, DiskOptions

        if self.disk_kv_path is None:
            if self.disk_kv_gib is not None or self.disk_kv_restore:
                raise NinferError("--disk-kv-gib and --disk-kv-restore need --disk-kv-path")
            return None
        gib = DEFAULT_DISK_GIB if self.disk_kv_gib is None else self.disk_kv_gib
        options = DiskOptions(self.disk_kv_path, gib, self.disk_kv_restore)
        if not options.restore:
            log.info("%s is written but never read; add --disk-kv-restore to resume from it", options.path)
        return options


DEFAULTS = Flags()
