"""Finds tool calls in an answer as it forms. Where tokens end makes no difference.

<tool_call>\\n<function=NAME>\\n<parameter=KEY>\\nVALUE\\n</parameter>\\n</function>\\n</tool_call>
<tool_call>\\n{"name": NAME, "arguments": {...}}\\n</tool_call>
"""

import re
from collections.abc import Mapping

from ninfer_cli.text import json_calls
from ninfer_cli.text.arguments import Arguments, quoted
from ninfer_cli.text.calls import CALL_CLOSE, CALL_OPEN, MALFORMED_CALL, CallDelta, Tool
from ninfer_cli.text.cursor import MAX_TAG, Cursor, Reader, Tag

Event = str | CallDelta

_NAME = r"""(?:\s*=|\s+name\s*=)\s*["']?(.+?)["']?\s*>"""
_FUNCTION = re.compile(rf"<(?:function|invoke){_NAME}")
_PARAMETER = re.compile(rf"<param(?:eter)?{_NAME}")
_FUNCTION_ENDS = ("</function>", "</invoke>")
_PARAMETER_ENDS = ("</parameter>", "</param>")
_VALUE_ENDS = (*(start + tag for tag in _PARAMETER_ENDS for start in ("\n", "")), "\n</function>")
_EXACT_ENDS = ("\n</parameter>", "</parameter>")
_TO_BRACE = re.compile(rf"[^{{}}]{{0,{MAX_TAG}}}")
_JSON_HEAD = re.compile(r'\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*')


class CallParser:
    """Splits text into text and calls. A call to an undeclared name stays text. Whitespace around calls is dropped.

    With `exact`, a grammar keeps the output in form: a value ends at the first line that starts with `</parameter>`.
    """

    def __init__(self, tools: Mapping[str, Tool], *, exact: bool = False) -> None:
        self.spoken = 0
        """How much of the input is settled as text, or lies before such text."""
        self._tools = tools
        self._exact = exact
        self._cursor = Cursor()
        self._events: list[Event] = []
        self._spaces: list[str] = []
        self._index = -1
        self._after_call = False
        self._finished = False
        self._reader = self._read()

    def feed(self, text: str, *, last: bool = False, finished: bool = False) -> list[Event]:
        """Take more text. `finished` says that with this `last` text the model ended its turn, and was not cut off."""
        self._cursor.add(text, last=last)
        self._finished = finished
        next(self._reader, None)
        events, self._events = self._events, []
        return events

    def _read(self) -> Reader[None]:
        while (yield from self._cursor.until((CALL_OPEN,), self._say)):
            yield from self._block()
        if not self._after_call:
            self._events += filter(None, ["".join(self._spaces)])
            self.spoken = self._cursor.position

    def _say(self, text: str) -> None:
        """Whitespace waits, as a call may follow it."""
        if words := text.rstrip():
            said = "".join(self._spaces) + words
            self._events.append(said.lstrip() if self._after_call and not self.spoken else said)
            self.spoken = self._cursor.position - len(text) + len(words)
            self._spaces, self._after_call = [], False
        self._spaces += filter(None, [text[len(words) :]])

    def _block(self) -> Reader[None]:
        cursor = self._cursor
        tag = yield from cursor.tag(len(CALL_OPEN))
        if name := (yield from self._function_name(tag)):
            while name:
                cursor.take(tag.end)
                yield from self._function(name)
                tag = yield from cursor.tag()
                name = yield from self._function_name(tag)
            yield from self._skip(CALL_CLOSE)
        elif not tag.text and (yield from cursor.peek(1, tag.end)) == "{":
            yield from self._json(tag.end)
        elif tag.cut and not self._finished:
            cursor.drop_rest()
        elif "\n" in tag.gap and not _FUNCTION.fullmatch(tag.text):
            yield from self._unreadable(cursor.take(len(CALL_OPEN)))
        else:
            self._say(cursor.take(len(CALL_OPEN)))

    def _function_name(self, tag: Tag) -> Reader[str | None]:
        """The declared tool that `tag` opens, unless what follows shows that the model only speaks of it."""
        if not (match := _FUNCTION.fullmatch(tag.text)) or match[1] not in self._tools:
            return None
        following = yield from self._cursor.tag(tag.end)
        is_json = not following.text and (yield from self._cursor.peek(1, following.end)) == "{"
        return match[1] if is_json or following.cut or _continues(following) else None

    def _function(self, name: str) -> Reader[None]:
        cursor, arguments = self._cursor, self._open(name)
        tag = yield from cursor.tag()
        if not tag.text and not tag.cut:
            cursor.take(tag.end)
            if not (yield from json_calls.members(cursor, arguments)):
                return
        while match := _PARAMETER.fullmatch((tag := (yield from cursor.tag())).text):
            cursor.take(tag.end)
            arguments.begin(match[1])
            if not (yield from self._value(arguments)):
                return
            arguments.end()
        yield from self._skip(*_FUNCTION_ENDS)
        if self._finished or not tag.cut:
            self._close()

    def _value(self, arguments: Arguments) -> Reader[bool]:
        """Read a value, less one framing newline on each side, and its closing tag. False if the output ends first."""
        cursor = self._cursor
        if framed := (yield from cursor.peek()) == "\n":
            cursor.take(1)
        start = cursor.position
        while end := (yield from cursor.until(_EXACT_ENDS if self._exact else _VALUE_ENDS, arguments.text)):
            starts_line = end.startswith("\n") or not framed or cursor.position == start
            if self._exact:
                closes = starts_line
            else:
                following = yield from cursor.tag(len(end))
                if end.endswith("</function>"):  # The model left out the parameter's end.
                    if following.text == CALL_CLOSE:
                        return True
                    closes = False
                elif starts_line:
                    closes = following.cut or _continues(following)
                else:
                    closes = "\n" in following.gap and _continues(following) and following.text != CALL_CLOSE
            taken = cursor.take(len(end))
            if closes:
                return True
            arguments.text(taken)
        return False

    def _json(self, brace: int) -> Reader[None]:
        """The arguments stream if the name comes first. Any other order is read whole."""
        cursor = self._cursor
        head = (yield from cursor.look(_TO_BRACE, brace + 1))[0]
        following = yield from cursor.peek(1, brace + 1 + len(head))
        if following == "{" and (match := _JSON_HEAD.fullmatch(head)) and match[1] in self._tools:
            cursor.take(brace + 1 + len(head))
            if (yield from json_calls.members(cursor, self._open(match[1]))):
                self._close()
                yield from json_calls.rest_of_object(cursor)
                yield from self._skip(CALL_CLOSE)
            return
        opening = cursor.take(brace)
        body = yield from json_calls.value(cursor)
        name, given = json_calls.whole_call(body)
        if name and name in self._tools and given is not None:
            self._open(name)
            self._write(given[1:-1])
            self._close()
            yield from self._skip(CALL_CLOSE)
        elif name is not None and name not in self._tools:
            self._say(opening + body)
        elif self._finished or (yield from cursor.peek()):
            yield from self._unreadable(opening + body)

    def _unreadable(self, start: str) -> Reader[None]:
        parts = [start]
        if (yield from self._cursor.until((CALL_CLOSE, CALL_OPEN), parts.append)) == CALL_CLOSE:
            self._open(MALFORMED_CALL)
            self._write(f'"text": {quoted("".join(parts) + self._cursor.take(len(CALL_CLOSE)))}')
            self._close()
        else:
            self._say("".join(parts))

    def _skip(self, *tags: str) -> Reader[None]:
        tag = yield from self._cursor.tag()
        if tag.text in tags:
            self._cursor.take(tag.end)
        elif tag.cut:
            self._cursor.drop_rest()

    def _open(self, name: str) -> Arguments:
        self._index += 1
        self._spaces, self._after_call = [], True
        self._events.append(CallDelta(self._index, name, "{", done=False))
        return Arguments(self._tools.get(name, Tool({})).parameters, self._write)

    def _write(self, fragment: str) -> None:
        if fragment:
            self._events.append(CallDelta(self._index, None, fragment, done=False))

    def _close(self) -> None:
        self._events.append(CallDelta(self._index, None, "}", done=True))


def _continues(tag: Tag) -> bool:
    """Whether a call may go on with `tag` where a parameter could start."""
    return tag.text in (*_FUNCTION_ENDS, CALL_CLOSE) or _PARAMETER.fullmatch(tag.text) is not None
