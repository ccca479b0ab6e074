"""How slow work reports to whoever shows it."""

from collections.abc import Callable

Progress = Callable[[str, int, int, str], None]
"""Called with (stage, done, total, unit), first with done = 0 and last with done = total. The unit "B" is bytes."""


def silent(phase: str, done: int, total: int, unit: str) -> None:
    """The `Progress` that shows nothing."""
