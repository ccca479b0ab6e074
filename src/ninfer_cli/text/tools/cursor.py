"""Reading from text that is still arriving. A reader is a generator that yields whenever it needs more."""

import re
from collections.abc import Callable, Collection, Generator, Sequence
from functools import cache
from typing import NamedTuple, TypeVar

from ninfer_cli.text.output.reasoning import open_end
from ninfer_cli.text.output.syntax import Syntax

T = TypeVar("T")
Reader = Generator[None, None, T]

MAX_GAP = 64
"""The most whitespace between two tags."""
MAX_TAG = 320
_GAP = re.compile(rf"\s{{0,{MAX_GAP}}}")
_TAG = re.compile(rf"(\s{{0,{MAX_GAP}}})(<[^<>\n]{{0,{MAX_TAG}}}>?)?")


class Tag(NamedTuple):
    """What follows the whitespace `gap`. `text` is empty unless that is a tag, ended by ">" or by its line."""

    gap: str
    text: str
    end: int
    """The tag's end, in characters from the cursor."""
    cut: bool
    """Whether the output ended before a tag did."""


@cache
def _any_of(literals: Sequence[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, literals)))


class Cursor:
    """A position in streamed text. Readers look ahead only a bounded way, and use `passes` to limit rereading."""

    def __init__(self, syntax: Syntax) -> None:
        self.syntax = syntax
        self.ended = False
        self.finished = False
        """Whether the model itself ended the text, and no limit cut it off."""
        self.position = 0
        """Characters taken so far."""
        self._given_back = self._furthest = 0
        self._text = ""
        self._at = 0
        self._taken: list[str] = []
        """What was taken since the last mark."""

    @property
    def passes(self) -> float:
        """How many times over the text has been given back to be read again."""
        return self._given_back / max(self._furthest, 1)

    def add(self, text: str, *, last: bool, finished: bool) -> None:
        self._text, self._at = self._text[self._at :] + text, 0
        self.ended, self.finished = last, finished

    def take(self, length: int) -> str:
        text = self._text[self._at : self._at + length]
        self._at += len(text)
        self.position += len(text)
        self._taken.append(text)
        return text

    def unread(self, text: str) -> None:
        """Give back `text`, which was the last to be taken."""
        if text:
            self._taken = [self.since_mark().removesuffix(text)]
            self._text, self._at = text + self._text[self._at :], 0
            self._given_back += len(text)
            self._furthest = max(self._furthest, self.position)
            self.position -= len(text)

    def mark(self) -> None:
        self._taken = []

    def since_mark(self) -> str:
        return "".join(self._taken)

    def take_rest(self) -> str:
        return self.take(len(self._text))

    def peek(self, length: int = 1, offset: int = 0) -> Reader[str]:
        """The coming characters; fewer only at the end."""
        while len(self._text) - self._at < offset + length and not self.ended:
            yield
        return self._text[self._at + offset : self._at + offset + length]

    def look(self, run: re.Pattern[str], offset: int = 0, final: str | tuple[()] = ()) -> Reader[re.Match[str]]:
        """Match `run`, a bounded pattern that matches every start of its matches. `final` ends a match early."""
        while True:
            match = run.match(self._text, self._at + offset)
            assert match is not None
            if match.end() < len(self._text) or self.ended or match[0].endswith(final):
                return match
            yield

    def tag(self, offset: int = 0) -> Reader[Tag]:
        match = yield from self.look(_TAG, offset, final=">")
        if match[0].endswith(">") or (match[2] and self._text.startswith("\n", match.end())):
            return Tag(match[1], match[2], offset + len(match[0]), cut=False)
        return Tag(match[1], "", offset + len(match[1]), cut=match.end() == len(self._text))

    def one_of(self, literals: Collection[str], offset: int = 0) -> Reader[tuple[str, int]]:
        """Which of `literals` follows any whitespace, or "", and where it ends. Nothing is taken."""
        offset += len((yield from self.look(_GAP, offset))[0])
        longest = max(map(len, literals), default=0)
        while True:
            coming = self._text[self._at + offset : self._at + offset + longest]
            found = next(filter(coming.startswith, literals), "")
            if found or self.ended or not any(literal.startswith(coming) for literal in literals):
                return found, offset + len(found)
            yield

    def accept(self, *literals: str) -> Reader[str]:
        """Take whitespace and one of `literals`, which is returned. If none is next, take nothing."""
        found, end = yield from self.one_of(literals)
        self.take(end if found else 0)
        return found

    def until(self, literals: tuple[str, ...], sink: Callable[[str], object]) -> Reader[str]:
        """Pass text to `sink` up to one of `literals`, which is returned but not taken. At the end, return ""."""
        while not (match := _any_of(literals).search(self._text, self._at)):
            rest = self._text[self._at :]
            sink(self.take(len(rest) if self.ended else open_end(rest, literals)))
            if self.ended:
                return ""
            yield
        sink(self.take(match.start() - self._at))
        return match[0]
