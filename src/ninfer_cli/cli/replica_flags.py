"""The flags that run a server as several replicas."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Flags:
    pass


DEFAULTS = Flags()
