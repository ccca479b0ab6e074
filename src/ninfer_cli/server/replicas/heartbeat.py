"""What a replica tells the front."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Loading:
    stage: str
    done: int
    total: int
    unit: str


@dataclass(frozen=True)
class Ready:
    url: str
    pid: int
    model: str
    slots: int
    context: int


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
    """Its load or its engine did. It has answered its open requests."""

    reason: str


@dataclass(frozen=True)
class Gone:
    """Its process has ended. Ray says so, and nothing follows."""


News = Loading | Ready | Logged | Recorded | Failed | Gone
Letter = tuple[str, News]
"""With the sender's id, which a replica that replaces it does not share."""
