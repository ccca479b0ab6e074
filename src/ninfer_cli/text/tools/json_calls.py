"""Reads the arguments of a call that is written as JSON, mending what models get wrong in it."""

import json
import re
from collections.abc import Callable

from ninfer_cli.text.tools.arguments import Arguments, as_json
from ninfer_cli.text.tools.cursor import MAX_GAP, MAX_TAG, Cursor, Reader
from ninfer_cli.text.tools.tags import closing

_ESCAPE = re.compile(
    r'\\(?:u[dD][89abAB][\da-fA-F]{2}\\u[dD][c-fC-F][\da-fA-F]{2}|u[\da-fA-F]{4}|["\\/bfnrt])', re.ASCII
)
_MAX_ESCAPE = 12
_STRUCTURE = tuple('"{}[],<')
_SPACE = rf"\s{{0,{MAX_GAP}}}"
_KEY_TEXT = rf'(?:[^"\\\n]|\\.?){{0,{MAX_TAG}}}'
_AFTER_STRING = re.compile(rf'{_SPACE}(?:\}}{_SPACE}|,?{_SPACE}(?:"{_KEY_TEXT}(?:"{_SPACE})?|\w{{1,64}})?)', re.DOTALL)
_GOES_ON = re.compile(r'\s*(?:\}\s*[},<]|,\s*\}|,?\s*".*"\s*:|,\s*\w+:|,\s*"\w+"\s+\S|\s<)', re.DOTALL)


def members(cursor: Cursor, arguments: Arguments) -> Reader[bool]:
    """Read the object whose opening brace is next. False if the output was cut off, or is beyond repair."""
    cursor.take(1)
    while (found := (yield from _skip(cursor, ","))) == '"':
        key: list[str] = []
        if not (yield from _string(cursor, key.append, is_key=True)) or (yield from _skip(cursor, " ")) != ":":
            return False
        arguments.begin("".join(key), in_quotes=True)
        if (yield from _skip(cursor, ":")) == '"':
            if not (yield from _string(cursor, arguments.text, is_key=False)):
                return False
            arguments.end()
        else:
            text = yield from value(cursor)
            if not (yield from cursor.peek()) or not arguments.literal(text):
                return False
    if found == "}":
        cursor.take(1)
        return True
    return (yield from _at_end(cursor)) and (bool(found) or cursor.finished)


def value(cursor: Cursor) -> Reader[str]:
    """The text of one value: up to its own closing bracket, to the comma or bracket that follows it, or to a tag."""
    parts: list[str] = []
    depth, call_ends = 0, _call_ends(cursor, "")
    while (found := (yield from cursor.until(_STRUCTURE, parts.append))) not in ("", "<"):
        if not depth and found in ",]}":
            break
        parts.append(cursor.take(1))
        depth += (found in "[{") - (found in "]}")
        if found in "]}" and not depth:
            break
        if found == '"':
            while (found := (yield from cursor.until(('"', "\\", *call_ends), parts.append))) == "\\":
                yield from cursor.peek(2)
                parts.append(cursor.take(2))
            parts.append(cursor.take(found == '"'))
    return "".join(parts)


def rest_of_call(cursor: Cursor) -> Reader[bool]:
    """Skip the members after the arguments, and the closing braces. False if they show that the arguments went on."""
    if (found := (yield from _skip_labels(cursor))) is None:
        return False
    while (yield from cursor.peek()) == "}":
        cursor.take(1)
    following = yield from cursor.tag()
    goes_on = "\n" in following.gap or (yield from cursor.peek(1, len(following.gap))) in (",", "{")
    return (found == "}" and goes_on) or (yield from _at_end(cursor))


def rest_of_object(cursor: Cursor) -> Reader[bool]:
    """As `rest_of_call`, for a call with no closing marker. Its brace may be missing before `;` or the end."""
    found = yield from _skip_labels(cursor)
    cursor.take(found == "}")
    return found is not None and (found in ("}", ";") or (yield from _at_end(cursor)))


def arguments_ended(cursor: Cursor) -> Reader[bool]:
    """Skip any spare brace. False if what follows shows that the arguments went on."""
    while (yield from cursor.accept("}")):
        pass
    return not (yield from cursor.one_of(',"'))[0]


def opens_members(cursor: Cursor, offset: int = 0) -> Reader[bool]:
    """Whether an object that `members` can read starts at `offset`. One in Python's quotes must be read whole."""
    if (yield from cursor.peek(1, offset)) != "{":
        return False
    inside = yield from cursor.tag(offset + 1)
    return (yield from cursor.peek(1, inside.end)) in ('"', "}", "")


def whole_calls(text: str) -> list[tuple[str, str]] | None:
    """The name and the JSON object of arguments of a call, or of each in an array. None if any cannot be read."""
    document = json.loads(as_json(text) or "null")
    calls = []
    for call in document if isinstance(document, list) else [document]:
        if isinstance(call, dict) and isinstance(call.get("function"), dict):
            call = call["function"]
        if not (isinstance(call, dict) and isinstance(call.get("name"), str)):
            return None
        given = call.get("arguments", call.get("parameters"))
        if isinstance(given, str):
            given = json.loads(as_json(given or "{}") or "null")
        elif given is None and call.keys() <= {"name", "arguments", "parameters", "id", "type"}:
            given = {}
        if not isinstance(given, dict):
            return None
        calls.append((call["name"], json.dumps(given, ensure_ascii=False)))
    return calls


def _skip_labels(cursor: Cursor) -> Reader[str | None]:
    """Skip a call's `id` and `type`, and give the next character. None if another member comes."""
    while (found := (yield from _skip(cursor, ","))) == '"':
        if not (yield from value(cursor)).startswith(('"id"', '"type"')):
            return None
    return found


def _at_end(cursor: Cursor) -> Reader[bool]:
    """Whether a closing tag, another call or the end of the output is next."""
    tag = yield from cursor.tag()
    if tag.cut or closing(tag, cursor.syntax) is not None:
        return True
    return bool((yield from cursor.one_of([cursor.syntax.call_open]))[0])


def _call_ends(cursor: Cursor, *last_lines: str) -> list[str]:
    """Each of `last_lines` with the closing marker on the next line, if calls have one."""
    return [f"{line}\n{cursor.syntax.call_close}" for line in last_lines if cursor.syntax.call_close]


def _skip(cursor: Cursor, separator: str) -> Reader[str]:
    """Take whitespace and `separator`, and give the next character."""
    while (following := (yield from cursor.peek())).isspace() or following == separator:
        cursor.take(1)
    return following


def _string(cursor: Cursor, sink: Callable[[str], None], *, is_key: bool) -> Reader[bool]:
    """Read a string, in which raw line breaks and pairs of quotes are let through. False if it has no clear end.

    An unknown escape keeps its backslash, and half a surrogate pair becomes U+FFFD.
    """
    cursor.take(1)
    paired = True
    # How a call ends whose last string lacks its closing quote. JSON allows no raw line break in a string.
    unquoted_ends = _call_ends(cursor, "}}", "}", "")
    while found := (yield from cursor.until(('"', "\\", *unquoted_ends), sink)):
        if found == "\\":
            start = yield from cursor.peek(2)
            if escape := _ESCAPE.match((yield from cursor.peek(_MAX_ESCAPE)) if start == "\\u" else start):
                character = json.loads(f'"{cursor.take(escape.end())}"')
                sink("\ufffd" if "\ud800" <= character <= "\udfff" else character)
                continue
        elif found == '"':
            if is_key or (yield from _quote_closes(cursor)):
                cursor.take(1)
                return paired
            paired = not paired
        elif (following := (yield from cursor.tag(len(found)))).cut or following.text == cursor.syntax.call_open:
            return paired and not is_key
        sink(cursor.take(1))
    return False


def _quote_closes(cursor: Cursor) -> Reader[bool]:
    """Whether the quote that is next ends a value: the object must go on after it, as far as can be seen."""
    if not cursor.syntax.call_close and (yield from cursor.one_of(("}", cursor.syntax.call_open), 1))[0]:
        return True  # Anything may follow a call that has no closing marker.
    seen = (yield from cursor.look(_AFTER_STRING, 1))[0]
    following = yield from cursor.peek(1, 1 + len(seen))
    if seen.rstrip().endswith("}") and any(marker.startswith(following) for marker in cursor.syntax.inner_markers):
        return True
    return not following or len(seen) >= MAX_GAP or _GOES_ON.match(seen + following) is not None
