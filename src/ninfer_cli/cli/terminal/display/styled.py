"""Streams replies to a terminal: dimmed reasoning, and answers as styled Markdown."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rich.cells import cell_len, chop_cells
from rich.console import Console
from rich.text import Text

from ninfer_cli.cli.terminal.console import ERASE_LINE
from ninfer_cli.cli.terminal.display.markdown import Line, Markdown, prose
from ninfer_cli.cli.terminal.display.plain import PlainDisplay
from ninfer_cli.cli.terminal.escaping import escape_controls, unescaped

FRAME_SECONDS = 1 / 30
MIN_WIDTH = 8
GUTTER = "│ "
WAITING = "…"
WRAP_OFF, WRAP_ON = "\x1b[?7l", "\x1b[?7h"


class StyledDisplay(PlainDisplay):
    """Only the cursor's row is ever drawn again, so no size of answer or screen can repeat a line in the scrollback."""

    def __init__(self) -> None:
        self._terminal = unescaped(sys.stdout)
        self._console = Console(file=self._terminal, force_terminal=True, soft_wrap=True)

    @contextmanager
    def reply(self) -> Iterator[None]:
        self._markdown: Markdown | None = None
        """None until the answer starts."""
        self._reasoned = False
        self._unfinished = ""
        self._shown = 0
        """How many characters of the unfinished line are in finished rows."""
        self._next_frame = 0.0
        self._draw([], Text(WAITING, "dim"))
        try:
            yield
        finally:
            self._draw(self._rest())

    def write(self, reasoning: str, answer: str) -> None:
        if reasoning:
            self._reasoned = True
            self._add(reasoning)
        if answer:
            if self._markdown is None:
                self._draw([*self._rest(), *[Text()] * self._reasoned])
                self._markdown = Markdown()
            self._add(answer)

    def recall(self, text: str, *, is_answer: bool) -> None:
        if is_answer:
            with self.reply():
                self.write("", text)
        else:
            super().recall(text, is_answer=False)

    def note(self, text: str, style: str = "dim", hang: int = 0) -> None:
        lines = (Line(Text(line, style), hang) for line in escape_controls(text).expandtabs().split("\n"))
        self._draw([row for line in lines for row, _ in _rows(line, 0, self._width())])

    def _add(self, text: str) -> None:
        *lines, self._unfinished = (self._unfinished + text).replace("\r\n", "\n").split("\n")
        if not lines and time.monotonic() < self._next_frame:
            return
        rows = [row for line in lines for row in self._finished(self._styled(line, finished=True))]
        live = None
        if self._unfinished.strip():
            *held, line = self._styled(self._unfinished.removesuffix("\r"), finished=False)
            rows += self._finished(held)
            *whole, (live, _) = _rows(line, self._shown, self._width())
            for row, end in whole:
                rows.append(row)
                self._shown = end
            live = _tail(live, self._width())
        self._draw(rows, live)
        self._next_frame = time.monotonic() + FRAME_SECONDS

    def _rest(self) -> list[Text]:
        """Finish the reasoning or the answer."""
        lines = self._styled(self._unfinished, finished=True) if self._unfinished else []
        self._unfinished = ""
        return self._finished([*lines, *(self._markdown.flush(self._width()) if self._markdown else ())])

    def _styled(self, line: str, *, finished: bool) -> list[Line]:
        line = escape_controls(line)
        if self._markdown is None:
            return [prose(Text(line.expandtabs(4), "dim"))._replace(gutter=GUTTER)]
        return self._markdown.take(line, self._width(), finished=finished)

    def _finished(self, lines: list[Line]) -> list[Text]:
        rows = []
        for line in lines:
            rows += [row for row, _ in _rows(line, self._shown, self._width())]
            self._shown = 0
        return rows

    def _draw(self, rows: list[Text], live: Text | None = None) -> None:
        """Replace the cursor's row with finished `rows`, and leave the cursor after `live`."""
        drawn = "".join(f"{self._codes(row)}\n" for row in rows)
        if live is not None:  # A terminal that finds the row wider than we do must not wrap it.
            drawn += f"{WRAP_OFF}{self._codes(live)}{WRAP_ON}"
        self._terminal.write(ERASE_LINE + drawn)
        self._terminal.flush()

    def _codes(self, text: Text) -> str:
        with self._console.capture() as capture:
            self._console.print(text, end="")
        return capture.get()

    def _width(self) -> int:
        """The last column is left for the cursor."""
        columns = 0
        with suppress(OSError):
            columns = os.get_terminal_size(self._terminal.fileno()).columns
        return max((columns or self._console.width) - 1, MIN_WIDTH)


def _rows(line: Line, start: int, width: int) -> Iterator[tuple[Text, int]]:
    """Wrap a line from its character `start`. Yields at least one row, each with the index at which it ends."""
    plain = line.text.plain
    while True:
        margin = line.gutter + " " * (min(line.hang or 0, width // 2) if start else 0)
        end = len(plain) if line.hang is None else _row_end(plain, start, width - len(margin))
        yield Text.assemble((margin, "dim"), _part(line.text, start, end)), end
        if end == len(plain):
            return
        start = end


def _row_end(text: str, start: int, width: int) -> int:
    """A row ends after a space, which may take the cursor's column, or else where it is full."""
    fits = start + max(len("".join(chop_cells(text[start : start + 4 * width], width)[:1])), 1)
    if fits >= len(text):
        return len(text)
    space = text.rfind(" ", start, fits + 1)
    is_wide = cell_len(text[fits]) > 1  # Chinese and Japanese break anywhere.
    return space + 1 if text[start : max(space, start)].strip() and not is_wide else fits


def _part(text: Text, start: int, end: int) -> Text:
    return text.divide([start, end])[1] if text else text


def _tail(row: Text, width: int) -> Text:
    """Cut the start off a row that is too wide."""
    row.expand_tabs()
    start = max(len(row) - width, 0)
    while cell_len(row.plain[start:]) > width:
        start += 1
    return _part(row, start, len(row))
