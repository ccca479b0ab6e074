"""What the parsers of all call forms share: text between calls, calls that stream, and calls that are malformed."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable

from ninfer_cli.text.output.syntax import Syntax
from ninfer_cli.text.tools import json_calls
from ninfer_cli.text.tools.arguments import Arguments, quoted
from ninfer_cli.text.tools.calls import MALFORMED_CALL, CallDelta, Calling
from ninfer_cli.text.tools.cursor import MAX_TAG, Cursor, Reader

Event = str | CallDelta

STREAM_FROM = 256
"""A call streams once its arguments have this many characters. Until then it can still be reported as malformed."""

_TOOL_NAME = re.compile(r"\w[\w.:/-]{0,127}")
_TO_BRACE = re.compile(rf"[^{{}}]{{0,{MAX_TAG}}}")
_JSON_HEAD = re.compile(r'\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*')


class CallParser(ABC):
    """Splits text into text and calls as it arrives, wherever the tokens end. Whitespace around calls is dropped."""

    def __init__(self, syntax: Syntax, calling: Calling) -> None:
        self.text_end = 0
        """How much of the input is settled as text, or lies before such text."""
        self.unfinished = False
        """Whether the last call was begun and never done."""
        self.in_header = False
        """Whether the text so far ends inside a header."""
        self.reasoning: list[str] = []
        """Reasoning that was found among the calls. The caller empties the list."""
        self._syntax = syntax
        self._calling = calling
        self._tools = calling.tools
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

    @abstractmethod
    def _read_calls(self) -> Reader[None]:
        """Read to the output's end. Text goes to `_emit_text`, and the cursor is marked where calls start."""

    def _at_call(self) -> Reader[bool]:
        return bool((yield from self._cursor.one_of([self._syntax.call_open]))[0])

    def _read(self) -> Reader[None]:
        if self._calling.or_json and not (yield from self._at_call()):
            while (yield from self._cursor.peek()):
                self._events.append(self._cursor.take_rest())
            return
        yield from self._read_calls()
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

    def _is_name(self, name: str) -> bool:
        return name in self._tools or (name not in self._calling.forbidden and _TOOL_NAME.fullmatch(name) is not None)

    def _json_head(self) -> Reader[str | None]:
        """If the name comes first and the arguments are JSON, take all before them, so that they can stream."""
        cursor = self._cursor
        head = (yield from cursor.look(_TO_BRACE, 1))[0]
        match = _JSON_HEAD.fullmatch(head)
        if not (match and self._is_name(match[1]) and (yield from json_calls.opens_members(cursor, 1 + len(head)))):
            return None
        cursor.take(1 + len(head))
        return match[1]

    def _json_call(self, name: str, rest: Callable[[Cursor], Reader[bool]]) -> Reader[bool]:
        """Read a call's arguments, which are next, and then its `rest`. False if it was cut off or malformed."""
        if (yield from json_calls.members(self._cursor, self._open(name))) and (yield from rest(self._cursor)):
            self._close()
            return True
        yield from self._abandon()
        return False

    def _json_object(self) -> Reader[bool]:
        """Read the object that is next as a call with no closing marker."""
        if name := (yield from self._json_head()):
            return (yield from self._json_call(name, json_calls.rest_of_object))
        return (yield from self._whole_json())

    def _whole_json(self, name: str | None = None) -> Reader[bool]:
        """Read the next value before anything is sent: a call, an array of calls, or the arguments for `name`."""
        text = yield from json_calls.value(self._cursor)
        calls = json_calls.whole_calls(text if name is None else f'{{"name": {quoted(name)}, "arguments": {text}}}')
        if calls is not None and all(self._is_name(called) for called, _ in calls):
            for called, arguments in calls:
                self._open(called)
                self._write(arguments[1:-1])
                self._close()
            return True
        if (yield from self._cursor.peek()) or self._cursor.finished:  # Only after a peek is the turn's end known.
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
            cursor.take_rest()

    def _drop_if_cut(self) -> Reader[bool]:
        """If a limit ended the output before the next tag did, drop the rest and return True."""
        if cut := (yield from self._cursor.tag()).cut and not self._cursor.finished:
            self._cursor.take_rest()
        return cut

    def _unreadable(self, *, surely_a_call: bool) -> Reader[None]:
        """Report the block, up to its end, as a malformed call. If it has no end and may be prose, it is text."""
        cursor = self._cursor
        found = yield from cursor.until(tuple(filter(None, (self._syntax.call_close, self._syntax.call_open))), len)
        closed = found not in ("", self._syntax.call_open)
        cursor.take(len(found) * closed)
        if closed or surely_a_call:
            self._open(MALFORMED_CALL)
            self._write(f'"text": {quoted(cursor.since_mark())}')
            self._close()
        else:
            self._emit_text(cursor.since_mark())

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
