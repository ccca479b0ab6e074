"""How many replicas there are, where, and what each needs."""

import re
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Self

from ninfer_cli.base.errors import NinferError
from ninfer_cli.engine.options import RuntimeOptions

AUTO = "auto"
_ADDRESS = re.compile(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+)):(\d{1,5})", re.ASCII)


@dataclass(frozen=True)
class ReplicaPlacement:
    count: int
    address: str | None
    """The address of a running cluster. None starts a private one."""
    gpus: int
    """The GPUs of each replica."""
    cpu_fallback: bool
    """Whether replicas run on the CPU if the cluster has no GPU."""

    @classmethod
    def of(cls, count: int, address: str | None, options: RuntimeOptions) -> Self:
        if address not in (None, AUTO):
            split_address(address)
        backend, cards = options.placement.backend, set(options.placement.gpus)
        if backend != "cpu" and cards != set(range(len(cards))):
            raise NinferError(
                "Ray gives each replica its GPUs, numbered from 0: leave out --device, or use --devices 0,1 for two "
                "each, and choose among the cards with CUDA_VISIBLE_DEVICES"
            )
        if find_spec("ray") is None:
            raise without_ray()
        return cls(count, address, 0 if backend == "cpu" else len(cards), backend == "auto")

    def gpus_each(self, in_cluster: int) -> int:
        """The GPUs to request for each replica. A cluster that was joined may have too few, as it can grow."""
        if self.cpu_fallback and not in_cluster:
            return 0
        if self.address is None and in_cluster < self.count * self.gpus:
            raise NinferError(
                f"Ray finds {in_cluster} GPUs here, and --replicas {self.count} needs {self.count * self.gpus}; "
                "ask for fewer, give --ray-address, or use --backend cpu"
            )
        return self.gpus


def split_address(address: str) -> tuple[str, int]:
    found = _ADDRESS.fullmatch(address)
    if not found or not 0 < int(found[3]) < 1 << 16:
        raise NinferError(f"--ray-address must be auto, or the head's HOST:PORT, not {address[:100]!r}")
    return found[1] or found[2], int(found[3])


def without_ray() -> NinferError:
    return NinferError("--replicas needs Ray Serve; in the checkout, run pip install '.[ray]'")
