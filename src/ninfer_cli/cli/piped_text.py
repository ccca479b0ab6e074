"""Reads the text that is piped or redirected to `ninfer run`."""

import glob
import os
import select
import stat
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.files import decode_text
from ninfer_cli.cli.console import log
from ninfer_cli.text.messages import MAX_FILE_BYTES

IDLE_SECONDS = 1.0


def piped_text() -> str:
    """Read stdin to its end, and drop the final newlines."""
    data = sys.stdin.buffer.read(MAX_FILE_BYTES + 1) if sys.stdin else b""
    if len(data) > MAX_FILE_BYTES:
        raise NinferError(f"the piped prompt is larger than the limit of {MAX_FILE_BYTES:,} bytes")
    return decode_text(data, "the piped prompt").rstrip("\n")


def text_beside_prompt(named_files: Iterable[str | Path]) -> str:
    """Read stdin if it is meant to follow `--prompt`. Scripts hand down a stdin that is not, which must not block."""
    if not sys.stdin or _is_stdin(named_files):
        return ""
    try:
        mode = os.fstat(sys.stdin.fileno()).st_mode
    except OSError:
        return ""
    if stat.S_ISCHR(mode):
        return ""  # A terminal, or /dev/null, which `nohup` opens for writing only.
    if stat.S_ISREG(mode) and sys.stdin.buffer.tell():
        return ""  # A `while read` loop is part of the way through this file.
    while os.name == "posix" and not _readable(IDLE_SECONDS):
        # The command before a `|` has the pipe as its stdout. A parent that merely holds it open does not.
        if not (stat.S_ISFIFO(mode) and _is_stdin(glob.glob("/proc/[0-9]*/fd/1"))) and not _readable(0):
            log.warning("stdin is open but idle, so only --prompt is used; to wait for stdin, leave out --prompt")
            return ""
    return piped_text()


def _readable(seconds: float) -> bool:
    return bool(select.select([sys.stdin], [], [], seconds)[0])


def _is_stdin(paths: Iterable[str | Path]) -> bool:
    """Whether any of the paths leads to the file or pipe that is stdin."""
    for path in paths:
        with suppress(OSError):
            if os.path.samestat(os.stat(path), os.fstat(sys.stdin.fileno())):
                return True
    return False
