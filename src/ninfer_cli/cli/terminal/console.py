"""What commands show on stderr: log lines and progress."""

import io
import logging
import os
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal

from ninfer_cli.base.progress import Progress, silent
from ninfer_cli.cli.terminal.escaping import EscapingStream, escape_controls, unescaped

LogLevel = Literal["trace", "debug", "info", "warning", "error", "critical", "off"]
_EXTRA_LEVELS = {"trace": logging.DEBUG - 5, "off": logging.CRITICAL + 10}

QUIET_SECONDS = 0.5
"""A phase that ends within this time is never shown."""
LINE_SECONDS = 5.0
"""The time between progress lines when stderr is not a terminal."""
ERASE_LINE = "\r\x1b[K"

log = logging.getLogger("ninfer")


def set_up_streams() -> None:
    """Make redirected output UTF-8 whatever the locale, so that no character can make a write fail.

    On a terminal, control codes are shown as text, whichever module prints them.
    """
    sys.stdout = sys.stdout or io.StringIO()  # None if the process was started without it.
    sys.stderr = sys.stderr or io.StringIO()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=stream.encoding if stream.isatty() else "utf-8", errors="replace")
    sys.stdout, sys.stderr = (
        EscapingStream(unescaped(one)) if one.isatty() else one for one in (sys.stdout, sys.stderr)
    )
    os.environ["PYTHON_COLORS"] = "0"  # A traceback's colours would be spelt out too.


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if sys.stderr.isatty():
            unescaped(sys.stderr).write(ERASE_LINE)  # A progress bar may be on this line.
        level = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        print(f"ninfer: {level}{record.getMessage()}", file=sys.stderr, flush=True)


def set_up_logging(level: LogLevel) -> None:
    """Send the package's log to stderr, one line a record."""
    log.handlers = [_StderrHandler()]
    log.setLevel(_EXTRA_LEVELS.get(level) or level.upper())
    warnings.filterwarnings("ignore", module=r"PIL\.")  # We ignore or refuse damaged images ourselves.


def progress_bars() -> AbstractContextManager[Progress]:
    """Show progress on stderr: bars on a terminal, else an occasional line. Nothing above log level info."""
    if log.level > logging.INFO:
        return nullcontext(silent)
    return _bars() if sys.stderr.isatty() else nullcontext(_Lines().report)


@contextmanager
def _bars() -> Iterator[Progress]:
    """Show one bar for each unfinished phase. Finished ones vanish."""
    bars: dict[str, Any] = {}

    def report(phase: str, done: int, total: int, unit: str) -> None:
        from tqdm import tqdm

        if phase not in bars:
            bars[phase] = tqdm(
                desc=escape_controls(phase),
                total=total,
                initial=done,
                unit=unit if unit == "B" else f" {unit}",
                unit_scale=unit == "B",
                delay=QUIET_SECONDS,
                leave=False,
                dynamic_ncols=True,
                file=unescaped(sys.stderr),
            )
        bar = bars[phase]
        bar.total = total
        bar.update(done - bar.n)
        if done >= total:
            bars.pop(phase).close()

    try:
        yield report
    finally:
        while bars:
            bars.popitem()[1].close()


class _Lines:
    """Progress for a log file. A phase that was shown at all is shown to its end."""

    def __init__(self) -> None:
        self._due: dict[str, float] = {}
        self._shown: set[str] = set()

    def report(self, phase: str, done: int, total: int, unit: str) -> None:
        now = time.monotonic()
        due = now >= self._due.setdefault(phase, now + QUIET_SECONDS)
        if due or (done >= total and phase in self._shown):
            amount = f"{done / 1e6:,.0f} of {total / 1e6:,.0f} MB" if unit == "B" else f"{done:,} of {total:,} {unit}"
            print(f"ninfer: {phase}: {amount}", file=sys.stderr, flush=True)
            self._due[phase] = now + LINE_SECONDS
            self._shown.add(phase)
        if done >= total:
            del self._due[phase]
            self._shown.discard(phase)
