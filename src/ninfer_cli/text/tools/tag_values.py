"""Finds the end of a parameter's value in the tag form, where a value may quote tags and a call may lack some.

The value ends at once at a well-formed end that closes no quoted tag. Any other possible end is only noted, and the
text after it is held. If no well-formed end follows, the most plausible of those is the repair.
"""

from collections.abc import Callable, Container
from enum import IntEnum

from ninfer_cli.text.tools.cursor import Cursor, Reader, Tag
from ninfer_cli.text.tools.tags import Level, Opening, closing_run, function_opening, parameter_opening, tag_starts

MAX_LATER_CALLS = 32
"""The search for a well-formed end gives up this many calls after a plausible one, which keeps the work linear."""
MAX_PASSES = 32
"""Once such searches have read the output this many times over, as when a model loops, the first end is taken."""

_CLOSE = "</parameter>"
_NEXT = "\n<parameter="
_ENFORCED_FOLLOWERS = (_NEXT, "\n</function>")


class _End(IntEnum):
    """Kinds of possible end, the most plausible first."""

    WELL_FORMED = 0
    BEFORE_TEXT = 1
    """Every closing tag is there, but text follows the call."""
    TAG_MISSING = 2
    IN_QUOTE = 3
    """The call ends while a call that the value quotes is still open."""
    STRAY = 4
    """Some closing tags start a line, and text follows them."""


def read_enforced_value(cursor: Cursor, sink: Callable[[str], None], expected: Container[str]) -> Reader[str | None]:
    """Read a value of a call that a grammar has shaped, and return how it ended.

    "" means at its closing tag. A name means at a line that opens that `expected` parameter, with no closing tag.
    None means that the output ended first, or that the grammar's end is not the model's: it lies past a line that
    closes the call, or is the closing tag of a quoted parameter.
    """
    if (yield from cursor.peek()) == "\n":
        cursor.take(1)
    start, quotes_call, overran = cursor.position, False, False
    call_tags = cursor.syntax.call_open, "\n" + cursor.syntax.call_close
    while end := (yield from cursor.until(("\n" + _CLOSE, _CLOSE, _NEXT, *call_tags), sink)):
        if end in call_tags:
            quotes_call |= end == cursor.syntax.call_open
            overran |= not quotes_call
            sink(cursor.take(len(end)))
            continue
        if end == _NEXT:
            opening = parameter_opening(tag := (yield from cursor.tag()))
            if opening and (yield from cursor.peek(1, tag.end)) == "\n":
                overran |= quotes_call or opening.name not in expected
                if not overran:
                    return opening.name
            sink(cursor.take(len(end)))
            continue
        closes = end != _CLOSE or cursor.position == start
        if not closes:
            following = yield from cursor.tag(len(end))
            closes = (following.gap + following.text).startswith(_ENFORCED_FOLLOWERS)
        cursor.take(len(end))
        if closes:
            return None if overran else ""
        sink(end)
    return None


class ValueReader:
    """Reads one value, less a framing newline on each side. `expected` are the declared parameters still to come."""

    def __init__(self, cursor: Cursor, sink: Callable[[str], None], own: Opening, expected: Container[str]) -> None:
        self._cursor = cursor
        self._sink = sink
        self._own = own
        self._expected = expected
        self._ends: dict[_End, int] = {}
        """The position of the first possible end of each kind."""
        self._held: list[str] = []
        """The text from the first possible end on."""
        self._quoted_parameters = self._quoted_on_line = self._later_calls = 0
        self._in_quoted_call = False
        self._on_tag_line = True
        """Whether the value started on its tag's line, and has had no line break."""
        self._start = 0

    def read(self) -> Reader[bool]:
        """Leave the cursor at the value's end. False if it has none: the output was cut off, or is beyond repair."""
        cursor = self._cursor
        if (yield from cursor.peek()) == "\n":
            cursor.take(1)
            self._on_tag_line = False
        self._start = cursor.position
        while self._later_calls < MAX_LATER_CALLS and (yield from cursor.until(tag_starts(cursor.syntax), self._keep)):
            tag = yield from cursor.tag()
            if tag.gap:
                self._quoted_on_line = 0
            run, following = yield from closing_run(cursor)
            if run:
                self._note_closing(run, following)
            else:
                yield from self._note_opening(tag)
            if _End.WELL_FORMED in self._ends or (self._ends and cursor.passes > MAX_PASSES):
                break
            self._keep(cursor.take(max(one.end for one in (tag, *run.values())) + (not tag.text)))
        return self._settle()

    def _keep(self, text: str) -> None:
        if "\n" in text[1:] or (text.startswith("\n") and not text.startswith("\n<")):
            self._quoted_on_line, self._on_tag_line = 0, False
        if self._ends:
            self._held.append(text)
        else:
            self._sink(text)

    def _note(self, end: _End) -> None:
        self._ends.setdefault(end, self._cursor.position)

    def _starts_line(self, tag: Tag) -> bool:
        return bool(tag.gap) or self._cursor.position == self._start

    def _of_this_call(self, opening: Opening | None) -> bool:
        """Whether a parameter's tag could be this call's, unlike the `<param name="x">` of an XML file."""
        return opening is not None and (opening.spelling == self._own.spelling or opening.name in self._expected)

    def _note_opening(self, tag: Tag) -> Reader[None]:
        if tag.cut and self._cursor.finished and (yield from self._cursor.peek(2, tag.end)) == "</":
            self._note(_End.TAG_MISSING)
        ends_line = (yield from self._cursor.peek(1, tag.end)) == "\n"
        opening = parameter_opening(tag, self._expected)
        if opening and self._of_this_call(opening):
            at_edge = self._starts_line(tag) or self._on_tag_line
            if at_edge and opening.name in self._expected and not self._in_quoted_call:
                self._note(_End.TAG_MISSING)
            self._quoted_parameters += ends_line
            self._quoted_on_line += not ends_line
        elif function_opening(tag) or tag.text == self._cursor.syntax.call_open:
            self._in_quoted_call |= ends_line or (self._starts_line(tag) and bool(self._ends))

    def _note_closing(self, run: dict[Level, Tag], following: Tag) -> None:
        first, *later = run.values()
        has_own_end, ends_call = Level.PARAMETER in run, max(run) > Level.PARAMETER
        nested = has_own_end and bool(self._quoted_on_line or self._quoted_parameters)
        if nested and self._quoted_on_line:
            self._quoted_on_line -= 1
        elif nested:
            self._quoted_parameters -= 1

        opening = None if ends_call else parameter_opening(following, self._expected)
        next_call = following.text == self._cursor.syntax.call_open or (ends_call and bool(function_opening(following)))
        over = following.cut or next_call
        apart = self._starts_line(first) or self._on_tag_line or "\n" in (*later, following)[0].gap
        whole = len(run) == len(Level)
        goes_on = opening is not None and opening.spelling == self._own.spelling
        if apart and not nested and (goes_on or (whole and over)):
            self._note(_End.WELL_FORMED)
        elif self._in_quoted_call:
            if over or (opening and opening.name in self._expected):
                self._note(_End.IN_QUOTE)
        elif apart and whole and not nested:
            self._note(_End.BEFORE_TEXT)
        elif over or (apart and (whole or self._of_this_call(opening))):
            self._note(_End.TAG_MISSING)
        elif self._starts_line(first) and not nested and (has_own_end or Level.CALL in run):
            self._note(_End.STRAY)
        if ends_call:
            self._later_calls += min(self._ends, default=_End.STRAY) <= _End.TAG_MISSING
            self._in_quoted_call = False

    def _settle(self) -> bool:
        """Pass on the held text up to the most plausible end, and give the rest back to the cursor."""
        if not self._ends:
            return False
        held, kind = "".join(self._held), min(self._ends)
        length = self._ends[kind] - min(self._ends.values())
        if kind > _End.TAG_MISSING and not self._cursor.finished:
            self._sink(held)
            return False
        if kind > _End.BEFORE_TEXT and self._ends.get(_End.STRAY, self._ends[kind]) < self._ends[kind]:
            self._cursor.unread(held)  # The stray tags may be the value's text or its end.
            return False
        self._sink(held[:length])
        self._cursor.unread(held[length:])
        return True
