"""Splits generated text into reasoning and answer, and finds stop strings, wherever the tokens end."""

import re
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from ninfer_cli.text.output.syntax import ANSWER_STARTS, MENTION_MARKS, Syntax

MAX_OPENING_GAP = 8
"""The most whitespace before an opening tag."""


@cache
def _close_patterns(syntax: Syntax) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Patterns for a marker that closes the reasoning, and for one at the text's end that still may."""
    close = re.escape(syntax.think_close)
    if not syntax.think_on_lines:
        return re.compile(close), re.compile("(?!)")
    certain = rf"(?<=\n){close}|{close}(?=[^{MENTION_MARKS}\\]|[{MENTION_MARKS}][{ANSWER_STARTS}]|\\[^n])"
    return re.compile(certain), re.compile(rf"{close}[{MENTION_MARKS}\\]\Z")


class Delta(NamedTuple):
    """Text that is now certain. Within one delta the reasoning came first."""

    reasoning: str = ""
    answer: str = ""


def open_end(text: str, patterns: Sequence[str]) -> int:
    """The start of the longest suffix of `text` that is a prefix of one of `patterns`."""
    longest = max(map(len, patterns), default=0)
    for start in range(max(0, len(text) - longest), len(text)):
        if any(pattern.startswith(text[start:]) for pattern in patterns):
            return start
    return len(text)


class StopMatcher:
    """Passes text on up to the first stop string to be completed, holding back what may become one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.matched: str | None = None
        self.armed = True
        """While this is false, stop strings that are completed pass as text."""

    def feed(self, text: str, *, last: bool) -> str:
        seen, text = len(self._held), self._held + text
        found = [
            (start + len(stop), start, stop)
            for stop in self._stops
            if (start := text.find(stop, max(seen + 1 - len(stop), 0))) >= 0
        ]
        if found and self.armed:
            _, start, self.matched = min(found)
            return text[:start]
        certain = len(text) if last else open_end(text, self._stops)
        self._held = text[certain:]
        return text[:certain]


class OutputParser:
    """Reasoning closes at a closing marker that is no mere mention of it. Whitespace after either marker is dropped.

    With `may_open`, an opening marker at the start of the output opens the reasoning. With `raw`, all text counts
    as answer and nothing is removed, but each kind of stop still watches only its own part. With `exact_gap`, the
    answer starts right after the `answer_gap` that a grammar puts behind the closing marker.
    """

    def __init__(
        self,
        syntax: Syntax,
        *,
        in_reasoning: bool,
        may_open: bool = False,
        stop: Sequence[str] = (),
        reasoning_stop: Sequence[str] = (),
        raw: bool = False,
        exact_gap: bool = False,
    ) -> None:
        self.in_reasoning = in_reasoning
        self._syntax = syntax
        self._close, self._undecided_close = _close_patterns(syntax)
        self._raw = raw
        self.in_gap = in_reasoning
        """Whether the answer has yet to start."""
        self._gap = "" if exact_gap else None
        """With `exact_gap`, the part of it that has come."""
        self._may_open = may_open
        self._just_opened = False
        self._held = ""
        self._previous = "\n"
        """The character before the held text."""
        self._reasoning_stops = StopMatcher(reasoning_stop)
        self._answer_stops = StopMatcher(stop)

    @property
    def matched_stop(self) -> str | None:
        """The stop string that ended the output. Text after it is dropped."""
        return self._reasoning_stops.matched or self._answer_stops.matched

    @property
    def closing(self) -> bool:
        """Whether whitespace would now close the reasoning."""
        return self._held == self._syntax.think_close

    @property
    def may_reason(self) -> bool:
        """Whether the reasoning is open, or may yet be opened."""
        return self.in_reasoning or self._may_open

    @property
    def undecided(self) -> bool:
        """Whether the next text may complete or confirm a marker that opens or closes the reasoning."""
        return self._may_open or (self.in_reasoning and bool(self._held))

    def arm_stops(self, armed: bool) -> None:
        self._reasoning_stops.armed = self._answer_stops.armed = armed

    def feed(self, text: str, *, last: bool = False) -> Delta:
        """Take more text. With `last`, nothing is held back."""
        reasoning = frame = answer = ""
        opening, text = self._open(text, last)
        if self.in_reasoning and self.matched_stop is None:
            reasoning, text = self._split(text, last)
            reasoning = self._reasoning_stops.feed(reasoning, last=last or not self.in_reasoning)
            if not self.in_reasoning and self.matched_stop is None:
                frame = self._syntax.think_close
        if not self.in_reasoning and self.matched_stop is None:
            if self.in_gap:
                gap = self._skip_gap(text)
                frame, text = frame + text[:gap], text[gap:]
            answer = self._answer_stops.feed(text, last=last)
        return Delta("", opening + reasoning + frame + answer) if self._raw else Delta(reasoning, answer)

    def _skip_gap(self, text: str) -> int:
        """The length of the whitespace at the start of `text` that still comes before the answer."""
        if self._gap is None:
            self.in_gap = not text.strip()
            return len(text) - len(text.lstrip())
        if not self._syntax.answer_gap:
            self.in_gap = False
            return 0
        _, whole, answer = (self._gap + text).partition(self._syntax.answer_gap)
        self._gap, self.in_gap = self._gap + text, not whole
        return len(text) - len(answer)

    def _open(self, text: str, last: bool) -> tuple[str, str]:
        """The model's own opening tag with its whitespace, and the text that is certainly not part of that."""
        opening = ""
        if self._may_open:
            text, self._held = self._held + text, ""
            start = text[:MAX_OPENING_GAP].lstrip() + text[MAX_OPENING_GAP:]
            if start.startswith(self._syntax.think_open):
                self.in_reasoning = self.in_gap = self._just_opened = True
                opening, tag, text = text.partition(self._syntax.think_open)
                opening += tag
            elif self._syntax.think_open.startswith(start) and not last:
                self._held = text
                return "", ""
            self._may_open = False
        if self._just_opened:
            gap = len(text) - len(text.lstrip())
            opening, text = opening + text[:gap], text[gap:]
            self._just_opened = not text
        return opening, text

    def _split(self, text: str, last: bool) -> tuple[str, str]:
        """The text that is certainly reasoning, and what follows its close."""
        if self._may_open:
            return "", ""
        text, self._held = self._held + text, ""
        if close := self._close.search(self._previous + text + " " * last):
            self.in_reasoning = False
            return text[: close.start() - 1], text[close.end() - 1 :]
        undecided = self._undecided_close.search(text)
        certain = len(text) if last else undecided.start() if undecided else open_end(text, (self._syntax.think_close,))
        self._previous, self._held = (self._previous + text)[certain], text[certain:]
        return text[:certain], ""
