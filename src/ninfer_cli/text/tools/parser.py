"""Finds tool calls in an answer as it arrives, wherever the tokens end. In Qwen's syntax, the two forms are:

<tool_call>\\n<function=NAME>\\n<parameter=KEY>\\nVALUE\\n</parameter>\\n</function>\\n</tool_call>
<tool_call>\\n{"name": NAME, "arguments": {...}}\\n</tool_call>
"""

import re
from collections.abc import Container, Mapping

from ninfer_cli.text.grammar.schemas import declared_names, is_any_string, property_branches
from ninfer_cli.text.output.syntax import Syntax
from ninfer_cli.text.tools import json_calls
from ninfer_cli.text.tools.arguments import Arguments, quoted
from ninfer_cli.text.tools.calls import MALFORMED_CALL, CallDelta, Tool
from ninfer_cli.text.tools.cursor import MAX_TAG, Cursor, Reader, Tag
from ninfer_cli.text.tools.tag_values import ValueReader, read_enforced_value
from ninfer_cli.text.tools.tags import Level, closing, function_opening, parameter_opening

Event = str | CallDelta

STREAM_FROM = 256
"""A call streams once its arguments have this many characters. Until then it can still be reported as malformed."""

_BARE_OPEN = "<function="
_ENDS = (Level.FUNCTION, Level.CALL)
_TOOL_NAME = re.compile(r"\w[\w.:/-]{0,127}")
_TO_BRACE = re.compile(rf"[^{{}}]{{0,{MAX_TAG}}}")
_JSON_HEAD = re.compile(r'\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*')


class CallParser:
    """Splits text into text and calls. Whitespace around calls is dropped.

    A grammar has shaped the calls to the `enforced` tools, so those get no repair that could break their schemas. A
    call to a `forbidden` name is malformed.
    """

    def __init__(
        self, syntax: Syntax, tools: Mapping[str, Tool], enforced: Container[str] = (), forbidden: Container[str] = ()
    ) -> None:
        self.text_end = 0
        """How much of the input is settled as text, or lies before such text."""
        self.unfinished = False
        """Whether the last call was begun and never done."""
        self._syntax = syntax
        self._tools = tools
        self._enforced = enforced
        self._forbidden = forbidden
        self._cursor = Cursor(syntax)
        self._events: list[Event] = []
        self._spaces: list[str] = []
        self._index = -1
        self._after_call = False
        self._unsent: CallDelta | None = None
        self._reader = self._read()

    def feed(self, text: str, *, last: bool = False, finished: bool = False) -> list[Event]:
        """Take more text. `finished` says that with this `last` text the model ended its turn, and was not cut off."""
        self._cursor.add(text, last=last, finished=finished)
        next(self._reader, None)
        events, self._events = self._events, []
        return events

    def _read(self) -> Reader[None]:
        openings = self._syntax.call_open, self._syntax.call_open[:-1] + "\n", _BARE_OPEN
        while found := (yield from self._cursor.until(openings, self._emit_text)):
            self._cursor.mark()
            yield from (self._bare_block() if found == _BARE_OPEN else self._block(found.rstrip()))
        if not self._after_call:
            self._events += filter(None, ["".join(self._spaces)])
            self.text_end = self._cursor.position

    def _emit_text(self, text: str) -> None:
        """Emit text, holding back whitespace at its end, which is dropped if a call follows."""
        if words := text.rstrip():
            said = "".join(self._spaces) + words
            self._events.append(said.lstrip() if self._after_call and not self.text_end else said)
            self.text_end = self._cursor.position - len(text) + len(words)
            self._spaces, self._after_call = [], False
        self._spaces += filter(None, [text[len(words) :]])

    def _block(self, opening: str) -> Reader[None]:
        cursor = self._cursor
        cursor.take(len(opening))
        tag = yield from cursor.tag()
        first = yield from cursor.peek(1, len(tag.gap))
        if (yield from self._function_name(tag)):
            yield from self._functions(self._enforced)
        elif first in ("{", "["):
            yield from self._json()
        elif tag.cut and not cursor.finished:
            cursor.drop_rest()
        elif "\n" in tag.gap and tag.text != self._syntax.call_open:
            yield from self._unreadable(surely_a_call=bool(tag.text))
        elif tag.text != self._syntax.call_open:
            self._emit_text(opening)

    def _bare_block(self) -> Reader[None]:
        """A function with no opening marker before it is a call if the call's end or the turn's end follows it."""
        cursor, parts = self._cursor, list[str]()
        if not (yield from self._function_name((yield from cursor.tag()))):
            self._emit_text(cursor.take(len(_BARE_OPEN)))
            return
        found = yield from cursor.until((self._syntax.call_close, self._syntax.call_open), parts.append)
        text = "".join(parts)
        if found == self._syntax.call_close or ((found or cursor.finished) and text.rstrip().endswith("</function>")):
            cursor.unread(text)
            yield from self._functions(enforced=())
        else:
            self._emit_text(text)

    def _is_name(self, name: str) -> bool:
        return name in self._tools or (name not in self._forbidden and _TOOL_NAME.fullmatch(name) is not None)

    def _function_name(self, tag: Tag) -> Reader[str | None]:
        """The tool that `tag` opens, unless what follows shows that the model only speaks of it."""
        if not (opening := function_opening(tag)) or not self._is_name(opening.name):
            return None
        following = yield from self._cursor.tag(tag.end)
        is_json = not following.text and (yield from self._cursor.peek(1, following.end)) == "{"
        names = declared_names(self._parameters(opening.name))
        ends = following.cut or closing(following, self._syntax) in _ENDS
        return opening.name if is_json or ends or parameter_opening(following, names) else None

    def _functions(self, enforced: Container[str]) -> Reader[None]:
        while name := (yield from self._function_name(tag := (yield from self._cursor.tag()))):
            self._cursor.take(tag.end)
            if not (yield from self._function(name, enforced=name in enforced)):
                yield from self._abandon()
                return
            self._close()
        yield from self._skip(Level.CALL)

    def _function(self, name: str, *, enforced: bool) -> Reader[bool]:
        """Read the parameters and the function's end. False if the output was cut off, or is beyond repair."""
        cursor, arguments = self._cursor, self._open(name)
        expected = declared_names(self._parameters(name))
        tag = yield from cursor.tag()
        if not tag.text and not tag.cut:
            cursor.take(tag.end)
            if not (yield from json_calls.members(cursor, arguments)):
                return False
        while opening := parameter_opening(tag := (yield from cursor.tag()), expected):
            cursor.take(tag.end)
            expected.discard(opening.name)
            arguments.begin(opening.name)
            if enforced:
                following = yield from read_enforced_value(cursor, arguments.text, expected)
                if following is None or (following and not self._accept_any_string(name, opening.name, following)):
                    return False
            elif (yield from ValueReader(cursor, arguments.text, opening, expected).read()):
                yield from self._skip(Level.PARAMETER)
            else:
                return False
            arguments.end()
        if tag.cut:
            cursor.drop_rest()
            return cursor.finished
        yield from self._skip(Level.FUNCTION)
        next_call = tag.text == self._syntax.call_open or function_opening(tag) is not None
        return next_call or closing(tag, self._syntax) in _ENDS

    def _accept_any_string(self, name: str, *keys: str) -> bool:
        """Whether any string fits each of these parameters, so that a repair cannot break the tool's schema."""
        return all(any(map(is_any_string, property_branches(self._parameters(name), key))) for key in keys)

    def _json(self) -> Reader[None]:
        """Read objects that are calls, and arrays of them."""
        cursor = self._cursor
        while True:
            cursor.take(len((yield from cursor.tag()).gap))
            if (first := (yield from cursor.peek())) == ",":
                cursor.take(1)
            elif first not in ("{", "["):
                yield from self._skip(Level.CALL)
                return
            elif name := (yield from self._json_head()):
                whole = yield from json_calls.members(cursor, self._open(name))
                if not (whole and (yield from json_calls.rest_of_call(cursor))):
                    yield from self._abandon()
                    return
                self._close()
            elif not (yield from self._whole_json()):
                return

    def _json_head(self) -> Reader[str | None]:
        """If the name comes first and the arguments are JSON, take all before them, so that they can stream."""
        cursor = self._cursor
        head = (yield from cursor.look(_TO_BRACE, 1))[0]
        match = _JSON_HEAD.fullmatch(head)
        if not (match and self._is_name(match[1])) or (yield from cursor.peek(1, 1 + len(head))) != "{":
            return None
        inside = yield from cursor.tag(2 + len(head))
        if (yield from cursor.peek(1, inside.end)) not in ('"', "}", ""):
            return None
        cursor.take(1 + len(head))
        return match[1]

    def _whole_json(self) -> Reader[bool]:
        calls = json_calls.whole_calls((yield from json_calls.value(self._cursor)))
        if calls is not None and all(self._is_name(name) for name, _ in calls):
            for name, arguments in calls:
                self._open(name)
                self._write(arguments[1:-1])
                self._close()
            return True
        if self._cursor.finished or (yield from self._cursor.peek()):
            yield from self._unreadable(surely_a_call=True)
        return False

    def _abandon(self) -> Reader[None]:
        """Report the open call as malformed. One that has begun to stream, or was cut off, is left unfinished."""
        cursor = self._cursor
        if self._unsent is not None and ((yield from cursor.peek()) or cursor.finished):
            self._unsent = None
            self._index -= 1
            yield from self._unreadable(surely_a_call=True)
            return
        self._send()
        while (yield from cursor.peek()):
            cursor.drop_rest()

    def _unreadable(self, *, surely_a_call: bool) -> Reader[None]:
        """Report the block, up to its end, as a malformed call. If it has no end and may be prose, it is text."""
        cursor = self._cursor
        found = yield from cursor.until((self._syntax.call_close, self._syntax.call_open), len)
        closed = found == self._syntax.call_close
        cursor.take(len(found) * closed)
        if closed or surely_a_call:
            self._open(MALFORMED_CALL)
            self._write(f'"text": {quoted(cursor.since_mark())}')
            self._close()
        else:
            self._emit_text(cursor.since_mark())

    def _skip(self, level: Level) -> Reader[None]:
        tag = yield from self._cursor.tag()
        if closing(tag, self._syntax) == level:
            self._cursor.take(tag.end)
        elif tag.cut:
            self._cursor.drop_rest()

    def _parameters(self, name: str) -> dict[str, object]:
        return self._tools[name].parameters if name in self._tools else {}

    def _open(self, name: str) -> Arguments:
        self._index += 1
        self._spaces, self._after_call, self.unfinished = [], True, True
        self._unsent = CallDelta(self._index, name, "{", done=False)
        return Arguments(self._parameters(name), self._write)

    def _write(self, fragment: str) -> None:
        if self._unsent is not None:
            self._unsent = CallDelta(self._index, self._unsent.name, self._unsent.arguments + fragment, done=False)
            if len(self._unsent.arguments) >= STREAM_FROM:
                self._send()
        elif fragment:
            self._events.append(CallDelta(self._index, None, fragment, done=False))

    def _send(self) -> None:
        self._events += filter(None, [self._unsent])
        self._unsent = None

    def _close(self) -> None:
        self._send()
        self.unfinished = False
        self._events.append(CallDelta(self._index, None, "}", done=True))
