"""The groups of flags that only `serve` has: the disk cache, several models, and replicas."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from ninfer_cli.base.errors import NinferError
from ninfer_cli.cli.flags.common import option, path_option, switch
from ninfer_cli.cli.terminal.console import log
from ninfer_cli.cli.terminal.help import Heading

if TYPE_CHECKING:
    from ninfer_cli.engine.options import DiskOptions

MAX_REPLICAS = 256
MAX_SECONDS = 10**9
CACHE = Heading("Prefix cache")


@dataclass(frozen=True)
class DiskFlags:
    heading = CACHE

    disk_kv_path: Annotated[
        Path | None, path_option("--disk-kv-path", "DIR", "Write cached conversations to this folder.")
    ] = None
    disk_kv_gib: Annotated[float | None, option("--disk-kv-gib", "N", "The most that it holds, 64 GiB by default.")] = (
        None
    )
    disk_kv_restore: Annotated[
        bool, switch("disk-kv-restore", "Resume from it too. Without this it is only written.")
    ] = False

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


@dataclass(frozen=True)
class RouterFlags:
    heading = Heading("Several models")

    models_dir: Annotated[
        Path | None, path_option("--models-dir", "DIR", "Serve this folder's models, not those of 'ninfer list'.")
    ] = None
    models_preset: Annotated[
        Path | None, path_option("--models-preset", "FILE", "An INI file with more models, and flags for each.")
    ] = None
    models_max: Annotated[
        int, option("--models-max", "N", "Models that are loaded together: 1 by default, 0 for any number.", min=0)
    ] = 1
    models_autoload: Annotated[bool, switch("models-autoload", "A request loads its model. On by default.")] = True
    unload_idle_seconds: Annotated[
        float, option("--unload-idle-seconds", "N", "Unload a model that has had no request for this long.")
    ] = 0

    def __post_init__(self) -> None:
        if not 0 <= self.unload_idle_seconds <= MAX_SECONDS:
            raise NinferError(f"--unload-idle-seconds must be from 0, which is never, to {MAX_SECONDS:,}")

    @property
    def names_models(self) -> bool:
        return self.models_dir is not None or self.models_preset is not None

    def check_one_model(self) -> None:
        if self.names_models or self.models_max != 1:
            flag = "--models-dir" if self.models_dir else "--models-preset" if self.models_preset else "--models-max"
            raise NinferError(f"{flag} is for several models; leave out either it or the MODEL")


@dataclass(frozen=True)
class ReplicaFlags:
    heading = Heading("Replicas")

    replicas: Annotated[
        int | None, option("--replicas", "N", "Run N replicas of the model on Ray Serve.", min=1, max=MAX_REPLICAS)
    ] = None
    ray_address: Annotated[
        str | None, option("--ray-address", "HOST:PORT", "Use this Ray cluster, or auto. By default, a private one.")
    ] = None

    def __post_init__(self) -> None:
        if self.ray_address is not None and self.replicas is None:
            raise NinferError("--ray-address needs --replicas N")
