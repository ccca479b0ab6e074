"""Keeps text from models, files and servers from controlling the terminal that shows it."""

from typing import Any, TextIO

_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"}


def escape_controls(text: str) -> str:
    """Spell out C0 and C1 control codes and DEL, except newline and tab."""
    return text.translate(_ESCAPES)


class EscapingStream:
    """Stands in for a terminal's stream, and writes control codes as text. CRLF is a line end, also across writes."""

    def __init__(self, terminal: TextIO) -> None:
        self.terminal = terminal
        self._held = ""

    def write(self, text: str) -> int:
        pending = (self._held + text).replace("\r\n", "\n")
        self._held = "\r" if pending.endswith("\r") else ""
        self.terminal.write(escape_controls(pending.removesuffix("\r")))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.terminal, name)


def unescaped(stream: TextIO | EscapingStream) -> TextIO:
    """Return the stream that takes the program's own control codes, such as those of a progress bar."""
    return stream.terminal if isinstance(stream, EscapingStream) else stream
