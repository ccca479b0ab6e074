"""Splits generated text into reasoning and answer, and finds stop strings. Where tokens end makes no difference."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ninfer_cli.text.thinking import THINK_CLOSE

_CLOSE = re.compile(re.escape(THINK_CLOSE) + r"(?=\s)")


class Delta(NamedTuple):
    """Text that is now certain. Within one delta the reasoning came first."""

    reasoning: str = ""
    answer: str = ""


def open_end(text: str, patterns: Sequence[str]) -> int:
    """Where the longest end of `text` starts that one of `patterns` begins with."""
    longest = max(map(len, patterns), default=0)
    for start in range(max(0, len(text) - longest), len(text)):
        if any(pattern.startswith(text[start:]) for pattern in patterns):
            return start
    return len(text)


class Stops:
    """Passes text on up to the first stop string to be completed, holding back what may become one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.matched: str | None = None

    def feed(self, text: str, *, last: bool) -> str:
        text = self._held + text
        found = [(start + len(stop), start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:
            _, start, self.matched = min(found)
            return text[:start]
        certain = len(text) if last else open_end(text, self._stops)
        self._held = text[certain:]
        return text[:certain]


class OutputParser:
    """Reasoning closes at a `</think>` followed by whitespace or the end; that whitespace is not part of the answer.

    With `raw`, all text counts as answer and nothing is removed, but each kind of stop still watches only its own part.
    """

    def __init__(
        self, *, in_reasoning: bool, stop: Sequence[str] = (), reasoning_stop: Sequence[str] = (), raw: bool = False
    ) -> None:
        self.in_reasoning = in_reasoning
        self._raw = raw
        self.in_gap = in_reasoning
        """Whether the answer has yet to start."""
        self._held = ""
        self._reasoning_stops = Stops(reasoning_stop)
        self._answer_stops = Stops(stop)

    @property
    def matched_stop(self) -> str | None:
        """The stop string that ended the output. Text after it is dropped."""
        return self._reasoning_stops.matched or self._answer_stops.matched

    @property
    def closing(self) -> bool:
        """Whether whitespace would now close the reasoning."""
        return self._held == THINK_CLOSE

    def feed(self, text: str, *, last: bool = False) -> Delta:
        """Take more text. With `last`, nothing is held back."""
        reasoning = frame = answer = ""
        if self.in_reasoning and self.matched_stop is None:
            reasoning, text = self._split(text, last)
            reasoning = self._reasoning_stops.feed(reasoning, last=last or not self.in_reasoning)
            if not self.in_reasoning and self.matched_stop is None:
                frame = THINK_CLOSE
        if not self.in_reasoning and self.matched_stop is None:
            if self.in_gap:
                gap = len(text) - len(text.lstrip())
                frame, text = frame + text[:gap], text[gap:]
                self.in_gap = not text
            answer = self._answer_stops.feed(text, last=last)
        return Delta("", reasoning + frame + answer) if self._raw else Delta(reasoning, answer)

    def _split(self, text: str, last: bool) -> tuple[str, str]:
        """The text that is certainly reasoning, and what follows its close."""
        text, self._held = self._held + text, ""
        if close := _CLOSE.search(text + " " if last else text):
            self.in_reasoning = False
            return text[: close.start()], text[close.end() :]
        certain = len(text) if last else open_end(text, (THINK_CLOSE,))
        self._held = text[certain:]
        return text[:certain], ""
