"""The flags that run a server as several replicas."""

from dataclasses import dataclass
from typing import Annotated

from ninfer_cli.base.errors import NinferError
from ninfer_cli.cli.flags.common import option

MAX_REPLICAS = 256


@dataclass(frozen=True)
class Flags:
    replicas: Annotated[
        int | None, option("--replicas", "N", "Run N copies of the model on Ray Serve.", min=1, max=MAX_REPLICAS)
    ] = None
    ray_address: Annotated[
        str | None, option("--ray-address", "HOST:PORT", "Use this Ray cluster, or auto. By default, a private one.")
    ] = None

    def __post_init__(self) -> None:
        if self.ray_address is not None and self.replicas is None:
            raise NinferError("--ray-address needs --replicas N")


DEFAULTS = Flags()
