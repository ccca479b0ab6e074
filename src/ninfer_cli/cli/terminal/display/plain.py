"""Shows replies as the model wrote them: the answer on stdout, and all else on stderr."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO


class _LineWriter:
    """Writes unbuffered, and tracks whether the last line has ended."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self.last = ""

    def write(self, text: str) -> None:
        if text:
            print(text, end="", file=self._file, flush=True)
            self.last = text[-1]

    def end_line(self) -> None:
        if self.last not in ("", "\n"):
            self.write("\n")


class PlainDisplay:
    def __init__(self, labels: bool = False) -> None:
        self._labels = labels

    @contextmanager
    def reply(self) -> Iterator[None]:
        """Take one reply's calls of `write`, and leave stdout ending in a newline."""
        self._answer, self._reasoning = _LineWriter(sys.stdout), _LineWriter(sys.stderr)
        try:
            yield
        finally:
            self._reasoning.end_line()
            self._answer.end_line()
        if not self._answer.last:
            self._answer.write("\n")

    def write(self, reasoning: str, answer: str) -> None:
        if self._labels and reasoning and not self._reasoning.last:
            self.note("[reasoning]")
        self._reasoning.write(reasoning)
        if answer:
            self._reasoning.end_line()
            if self._labels and self._reasoning.last and not self._answer.last:
                self.note("[answer]")
            self._answer.write(answer)

    def recall(self, text: str, *, is_answer: bool) -> None:
        """Show a message of an earlier chat."""
        self.note(text if is_answer else f"> {text}", "bold")

    def note(self, text: str, style: str = "dim", hang: int = 0) -> None:
        """Show the program's own words, in one of rich's styles. `hang` indents the later rows of a long line."""
        print(text, file=sys.stderr, flush=True)
