"""Reads the arguments of a call that is written as JSON, mending what models get wrong in it."""

import json
import re
from collections.abc import Callable

from ninfer_cli.text.arguments import Arguments, as_json
from ninfer_cli.text.cursor import Cursor, Reader

_ESCAPE = re.compile(
    r'\\(?:u[dD][89abAB][\da-fA-F]{2}\\u[dD][c-fC-F][\da-fA-F]{2}|u[\da-fA-F]{4}|["\\/bfnrt])', re.ASCII
)
_LONGEST_ESCAPE = 12
_STRUCTURE = tuple('"{}[],<')


def members(cursor: Cursor, arguments: Arguments) -> Reader[bool]:
    """Read the object whose opening brace is next. False if the output ends inside it."""
    cursor.take(1)
    while (found := (yield from cursor.until(('"', "}", "<"), _ignore))) == '"':
        key: list[str] = []
        if not (yield from _string(cursor, key.append)):
            return False
        while (first := (yield from cursor.peek())).isspace() or first == ":":
            cursor.take(1)
        arguments.begin("".join(key), in_quotes=True)
        if first == '"':
            if not (yield from _string(cursor, arguments.text)):
                return False
            arguments.end()
        else:
            text = yield from value(cursor)
            if not (yield from cursor.peek()):
                return False
            arguments.literal(text)
    if found == "}":
        cursor.take(1)
    return bool(found)


def value(cursor: Cursor) -> Reader[str]:
    """The text of one value, up to the comma or bracket that follows it, or to a tag."""
    parts: list[str] = []
    depth = 0
    while (found := (yield from cursor.until(_STRUCTURE, parts.append))) not in ("", "<"):
        if not depth and found in ",]}":
            break
        parts.append(cursor.take(1))
        depth += (found in "[{") - (found in "]}")
        if found == '"':
            while (yield from cursor.until(('"', "\\"), parts.append)) == "\\":
                yield from cursor.peek(2)
                parts.append(cursor.take(2))
            parts.append(cursor.take(1))
    return "".join(parts)


def rest_of_object(cursor: Cursor) -> Reader[None]:
    """Skip any further members and the closing brace."""
    yield from value(cursor)
    while (following := (yield from cursor.peek())) == ",":
        cursor.take(1)
        yield from value(cursor)
    if following == "}":
        cursor.take(1)


def whole_call(text: str) -> tuple[str | None, str | None]:
    """The name and the JSON object of arguments, each None if it cannot be read."""
    call = json.loads(as_json(text) or "null")
    if not (isinstance(call, dict) and isinstance(call.get("name"), str)):
        return None, None
    given = call.get("arguments", call.get("parameters")) or {}
    if isinstance(given, str):
        given = json.loads(as_json(given) or "null")
    return call["name"], json.dumps(given, ensure_ascii=False) if isinstance(given, dict) else None


def _string(cursor: Cursor, sink: Callable[[str], None]) -> Reader[bool]:
    """Raw line breaks are let through, an unknown escape keeps its backslash, and half a surrogate pair is U+FFFD."""
    cursor.take(1)
    while (found := (yield from cursor.until(('"', "\\"), sink))) == "\\":
        start = yield from cursor.peek(2)
        if escape := _ESCAPE.match((yield from cursor.peek(_LONGEST_ESCAPE)) if start == "\\u" else start):
            character = json.loads(f'"{cursor.take(escape.end())}"')
            sink("\ufffd" if "\ud800" <= character <= "\udfff" else character)
        else:
            sink(cursor.take(1))
    cursor.take(1)
    return bool(found)


def _ignore(text: str) -> None:
    """For commas and whitespace."""
