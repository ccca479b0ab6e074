"""Reads the text that is piped or redirected to a command."""

import os
import stat
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.files import decode_text
from ninfer_cli.text.prompt.messages import MAX_FILE_BYTES


def piped_text() -> str:
    """Read stdin to its end, and drop the final newlines."""
    return decode_text(piped_bytes("the piped prompt", MAX_FILE_BYTES), "the piped prompt").rstrip("\n")


def piped_bytes(what: str, limit: int) -> bytes:
    data = sys.stdin.buffer.read(limit + 1) if sys.stdin else b""
    if len(data) > limit:
        raise NinferError(f"{what} is larger than the limit of {limit:,} bytes")
    return data


def text_beside_prompt(named_files: Iterable[str | Path]) -> str:
    """Read the text that follows `--prompt`: stdin, unless it is a terminal or has another use."""
    if not sys.stdin:
        return ""
    with suppress(OSError):  # stdin has no file descriptor.
        status = os.fstat(sys.stdin.fileno())
        begun = stat.S_ISREG(status.st_mode) and sys.stdin.buffer.tell()  # As in a `while read` loop.
        named = any(os.path.samestat(os.stat(path), status) for path in named_files if os.path.exists(path))
        if not (stat.S_ISCHR(status.st_mode) or begun or named):
            return piped_text()
    return ""
