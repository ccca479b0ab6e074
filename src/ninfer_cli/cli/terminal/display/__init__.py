"""How replies and notes reach the user: styled on a capable terminal, and else plain."""

import os
import sys

from ninfer_cli.cli.terminal.display.plain import PlainDisplay


def is_dumb_terminal() -> bool:
    return os.environ.get("TERM", "").lower() in ("dumb", "unknown")


def open_display(*, verbatim: bool, labels: bool = False) -> PlainDisplay:
    """`verbatim` answers are never styled or wrapped. `labels` names the reasoning where it cannot be dimmed."""
    if verbatim or is_dumb_terminal() or not (sys.stdout.isatty() and sys.stderr.isatty()):
        return PlainDisplay(labels)
    from ninfer_cli.cli.terminal.display.styled import StyledDisplay

    return StyledDisplay()
