"""The heartbeats that an upstream server sends to its router."""

from dataclasses import dataclass

from ninfer_cli.server.served_model import ModelCard


@dataclass(frozen=True)
class Loading:
    stage: str = "starting"
    """The phase of loading. The fields are also the keys of `progress` in /stats."""
    done: int = 0
    total: int = 0
    unit: str = ""


@dataclass(frozen=True)
class Ready:
    url: str
    pid: int
    card: ModelCard


@dataclass(frozen=True)
class Logged:
    level: int
    text: str


@dataclass(frozen=True)
class Recorded:
    """A line of the request log."""

    text: str


@dataclass(frozen=True)
class Failed:
    """The server's load or engine has failed. It answers its open requests itself."""

    reason: str


@dataclass(frozen=True)
class Gone:
    """The server's process has ended. No heartbeat follows."""


Heartbeat = Loading | Ready | Logged | Recorded | Failed | Gone
