"""The tags of a tool call, in the spellings that models use."""

import re
from collections.abc import Container
from enum import IntEnum
from functools import cache
from typing import NamedTuple

from ninfer_cli.text.output.syntax import Syntax
from ninfer_cli.text.tools.cursor import Cursor, Reader, Tag

_NAME = r"""(\s*=|\s+name\s*=)\s*["']?(.+?)["']?\s*>?"""
_FUNCTION = re.compile(rf"<(function|invoke){_NAME}")
_PARAMETER = re.compile(rf"<(param|parameter){_NAME}")
_MISSPELLED = re.compile(r"""<par\w*[\s:=]+["']?([^\s"'<>]+)["']?>?""")


class Opening(NamedTuple):
    """A tag that opens a function or a parameter."""

    name: str
    spelling: str
    """The tag without its name, such as `parameter=`."""


class Level(IntEnum):
    """What a closing tag closes, innermost first."""

    PARAMETER = 0
    FUNCTION = 1
    CALL = 2


_CLOSING = {
    "</parameter": Level.PARAMETER,
    "</param": Level.PARAMETER,
    "</function": Level.FUNCTION,
    "</invoke": Level.FUNCTION,
}


@cache
def tag_starts(syntax: Syntax) -> tuple[str, ...]:
    """The strings that a call's well-spelled tags start with, each with and without a line break before it."""
    openings = "<param", "<function", "<invoke", syntax.call_open[:-1]
    closings = "</param", "</function", "</invoke", syntax.call_close[:-1]
    return tuple(start + tag for start in ("\n", "") for tag in openings + closings)


def function_opening(tag: Tag) -> Opening | None:
    return _opening(_FUNCTION.fullmatch(tag.text))


def parameter_opening(tag: Tag, expected: Container[str] = ()) -> Opening | None:
    """A misspelled tag, such as `<parameter path>`, counts if it names an `expected` parameter."""
    if opening := _opening(_PARAMETER.fullmatch(tag.text)):
        return opening
    match = _MISSPELLED.fullmatch(tag.text)
    return Opening(match[1], "parameter=") if match and match[1] in expected else None


def _opening(match: re.Match[str] | None) -> Opening | None:
    return match and Opening(match[3], match[1] + match[2].replace(" ", ""))


def closing(tag: Tag, syntax: Syntax) -> Level | None:
    text = tag.text.removesuffix(">")
    return Level.CALL if text and text == syntax.call_close[:-1] else _CLOSING.get(text)


def closing_run(cursor: Cursor) -> Reader[tuple[dict[Level, Tag], Tag]]:
    """The closing tags that come next, each further out than the last, and the tag after them. Nothing is taken."""
    run: dict[Level, Tag] = {}
    tag = yield from cursor.tag()
    while (level := closing(tag, cursor.syntax)) is not None and level > max(run, default=-1):
        run[level] = tag
        tag = yield from cursor.tag(tag.end)
    return run, tag
