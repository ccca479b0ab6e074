"""The callback by which slow work reports its progress."""

from collections.abc import Callable

Progress = Callable[[str, int, int, str], None]
"""It takes (phase, done, total, unit), first with done = 0 and last with done = total. The unit "B" is bytes."""


def silent(phase: str, done: int, total: int, unit: str) -> None:
    """The `Progress` that shows nothing."""
