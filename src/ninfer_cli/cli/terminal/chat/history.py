"""The history of what the user has entered, in a file that only they can read."""

import json
import os
import stat
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from prompt_toolkit.history import History, InMemoryHistory

from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.files import replacing, user_path
from ninfer_cli.cli.terminal.chat.transcript import PRIVATE
from ninfer_cli.cli.terminal.console import log

SCHEMA_VERSION = 1
MAX_ENTRIES = 1000


def open_history() -> History:
    root = user_path(os.environ.get("XDG_STATE_HOME") or os.environ.get("LOCALAPPDATA") or "~/.local/state")
    if os.environ.get("NINFER_NO_HISTORY") or not root.is_absolute():
        return InMemoryHistory()
    return PrivateHistory(root / "ninfer" / "history.jsonl")


class PrivateHistory(History):
    """A line of JSON for each entry. Lines are appended, so several chats may share the file."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        self._writable = True

    def load_history_strings(self) -> Iterable[str]:
        """Return the newest entries, last first. A file with twice as many is cut down to them."""
        numbered: deque[tuple[int, bytes]] = deque(maxlen=MAX_ENTRIES)
        with suppress(OSError, NinferError):
            with self._path.open("rb") as file:
                numbered.extend(enumerate(filter(bytes.strip, file), 1))
            if numbered and numbered[-1][0] >= 2 * MAX_ENTRIES:
                with replacing(self._path.resolve()) as shorter:
                    os.chmod(shorter.name, PRIVATE)
                    shorter.writelines(line for _, line in numbered)
        return [text for _, line in reversed(numbered) if (text := _entry(line))]

    def store_string(self, string: str) -> None:
        if not self._writable:
            return
        try:
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with open(self._path, "a+b", opener=lambda path, flags: os.open(path, flags, PRIVATE)) as file:
                status = os.fstat(file.fileno())
                if stat.S_ISREG(status.st_mode):  # It may be a link to /dev/null.
                    self._path.chmod(PRIVATE)
                file.seek(max(status.st_size - 1, 0))
                gap = "" if file.read(1) in (b"", b"\n") else "\n"  # A crash may have cut the last line short.
                file.write(f"{gap}{json.dumps({'schema_version': SCHEMA_VERSION, 'text': string})}\n".encode())
        except OSError as error:
            self._writable = False
            log.warning("this chat's input is not kept, as %s cannot be written: %s", self._path, error.strerror)


def _entry(line: bytes) -> str | None:
    with suppress(ValueError, RecursionError):
        match json.loads(line):
            case {"text": str(text)}:
                return text
    return None
